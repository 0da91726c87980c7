// The algorithms of examples/ray_tracer.py, particles.py and hash_join.py, with one thread for each element.
// Each kernel's first argument is its number of elements. No index is checked.

#define ELEMENT(name) const int name = blockIdx.x * blockDim.x + threadIdx.x; if (name >= count) return
#define INF __int_as_float(0x7f800000)

__device__ float dot(float3 a, float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ float3 from_eye(const float* p) { return make_float3(p[0], p[1], p[2] + 3.5f); }

__device__ float entry_into_box(const float* box, float3 inverse) {
  const float3 a = from_eye(box), b = from_eye(box + 3);
  const float3 low = make_float3(a.x * inverse.x, a.y * inverse.y, a.z * inverse.z);
  const float3 high = make_float3(b.x * inverse.x, b.y * inverse.y, b.z * inverse.z);
  const float enters = fmaxf(fmaxf(0.f, fminf(low.x, high.x)), fmaxf(fminf(low.y, high.y), fminf(low.z, high.z)));
  const float leaves = fminf(fmaxf(low.x, high.x), fminf(fmaxf(low.y, high.y), fmaxf(low.z, high.z)));
  return enters <= leaves ? enters : INF;
}

__device__ float entry_into_sphere(const float* sphere, float3 ray) {
  const float3 offset = from_eye(sphere);
  const float along = dot(offset, ray);
  const float3 aside = make_float3(offset.x - along * ray.x, offset.y - along * ray.y, offset.z - along * ray.z);
  const float room = sphere[3] * sphere[3] - dot(aside, aside);
  return room < 0 ? INF : along - sqrtf(room);
}

extern "C" __global__ void trace(int count, const float* __restrict__ boxes, const float* __restrict__ spheres,
                                 int leaves, int size, int* hits, float* light) {
  ELEMENT(pixel);
  float3 ray = make_float3((pixel % size + 0.5f) / size - 0.5f, 0.5f - (pixel / size + 0.5f) / size, 1.f);
  const float scale = rsqrtf(dot(ray, ray));
  ray = make_float3(ray.x * scale, ray.y * scale, scale);
  const float3 inverse = make_float3(1 / ray.x, 1 / ray.y, 1 / ray.z);
  int stack[32], top = 1, hit = -1;
  float nearest = INF;
  stack[0] = 0;
  while (top > 0) {
    const int node = stack[--top];
    if (entry_into_box(boxes + 6 * node, inverse) >= nearest) continue;
    if (node < leaves - 1) {
      stack[top++] = 2 * node + 2;
      stack[top++] = 2 * node + 1;
    } else {
      const float distance = entry_into_sphere(spheres + 4 * (node - leaves + 1), ray);
      if (distance < nearest) nearest = distance, hit = node - leaves + 1;
    }
  }
  hits[pixel] = hit;
  light[pixel] = hit < 0 ? 0.f : (dot(from_eye(spheres + 4 * hit), ray) - nearest) / spheres[4 * hit + 3];
}

__device__ int cell_of(float x, int cells) { return min(max(int(x * cells), 0), cells - 1); }

extern "C" __global__ void link(int count, const float2* __restrict__ position, int cells, int* heads, int* links) {
  ELEMENT(i);
  links[i] = atomicExch(heads + cell_of(position[i].y, cells) * cells + cell_of(position[i].x, cells), i + 1);
}

extern "C" __global__ void step(int count, const float2* __restrict__ position, float2* velocity, int cells, float dt,
                                const int* __restrict__ heads, const int* __restrict__ links, float2* moved) {
  ELEMENT(i);
  const float2 own = position[i];
  const int column = cell_of(own.x, cells), row = cell_of(own.y, cells);
  const float width = 1.f / cells;
  float2 push = make_float2(__saturatef(own.x) - own.x, __saturatef(own.y) - own.y);
  for (int cell = 0; cell < 9; cell++) {
    const int y = row + cell / 3 - 1, x = column + cell % 3 - 1;
    if (y < 0 || y >= cells || x < 0 || x >= cells) continue;
    for (int other = heads[y * cells + x] - 1; other >= 0; other = links[other] - 1) {
      const float dx = own.x - position[other].x, dy = own.y - position[other].y, squared = dx * dx + dy * dy;
      if (0 < squared && squared < width * width) {
        const float overlap = rsqrtf(squared) * width - 1;
        push.x += overlap * dx, push.y += overlap * dy;
      }
    }
  }
  const float2 moving = make_float2(velocity[i].x * (1 - 4 * dt) + 20000 * push.x * dt,
                                    velocity[i].y * (1 - 4 * dt) + (20000 * push.y - 2) * dt);
  velocity[i] = moving;
  moved[i] = make_float2(own.x + moving.x * dt, own.y + moving.y * dt);
}

__device__ int home(int key, int bits) { return (unsigned(key) * 0x9E3779B9u) >> (32 - bits); }

extern "C" __global__ void build(int count, const int* __restrict__ keys, int bits, int* table) {
  ELEMENT(row);
  int slot = home(keys[row], bits);
  while (atomicCAS(table + slot, 0, row + 1) != 0) slot = (slot + 1) & ((1 << bits) - 1);
}

extern "C" __global__ void probe(int count, const int* __restrict__ table, const int* __restrict__ keys,
                                 const int* __restrict__ wanted, int bits, int2* pairs, int* found) {
  ELEMENT(row);
  const int key = wanted[row];
  int slot = home(key, bits), match;
  while ((match = table[slot] - 1) >= 0 && keys[match] != key) slot = (slot + 1) & ((1 << bits) - 1);
  if (match >= 0) pairs[atomicAdd(found, 1)] = make_int2(row, match);
}
