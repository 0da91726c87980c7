export class ShapeError extends Error { name = "ShapeError"; }
export class BoundsError extends Error { name = "BoundsError"; }
export class DeviceError extends Error { name = "DeviceError"; }

const ERRORS = {shape: ShapeError, bounds: BoundsError, device: DeviceError};
const ARRAYS = {
  f32: Float32Array, f16: Uint16Array, bf16: Uint16Array, i32: Int32Array, u32: Uint32Array,
  i16: Int16Array, u16: Uint16Array, i8: Int8Array, u8: Uint8Array, bool: Uint8Array,
};
const ALSO_ACCEPTED = {f16: "Float16Array", u8: "Uint8ClampedArray"};
const INTEGERS = {
  i32: [-(2 ** 31), 2 ** 31 - 1], u32: [0, 2 ** 32 - 1], i16: [-32768, 32767], u16: [0, 65535],
  i8: [-128, 127], u8: [0, 255],
};
const SETTERS = {f32: "setFloat32", i32: "setInt32", u32: "setUint32"};
// `run` submits this many at a time, which keeps each submission short of the driver's watchdog.
const LAUNCHES_PER_SUBMISSION = 128;

const floorMod = (a, b) => (a % b !== 0 && a < 0 !== b < 0 ? (a % b) + b : a % b);
const OPERATORS = {
  "+": (...terms) => terms.reduce((a, b) => a + b),
  "*": (...factors) => factors.reduce((a, b) => a * b),
  "//": (a, b) => (b ? Math.floor(a / b) : 0),
  "%": (a, b) => (b ? floorMod(a, b) : 0),
  min: Math.min,
  max: Math.max,
};
const OPS = {
  add: (a, b) => a + b, sub: (a, b) => a - b, mul: (a, b) => a * b, div: (a, b) => a / b,
  floordiv: (a, b) => Math.floor(a / b), mod: floorMod, pow: (a, b) => (a === 1 ? 1 : a ** b),
  neg: (a) => -a, abs: Math.abs, minimum: Math.min, maximum: Math.max,
  lt: (a, b) => a < b, le: (a, b) => a <= b, eq: (a, b) => a === b, ne: (a, b) => a !== b,
  and: (a, b) => a & b, or: (a, b) => a | b, xor: (a, b) => a ^ b, not: (a) => !a, where: (c, a, b) => (c ? a : b),
  floor: Math.floor, ceil: Math.ceil, sqrt: Math.sqrt,
  isnan: Number.isNaN, isinf: (a) => Math.abs(a) === Infinity, isfinite: Number.isFinite, cast: (a) => a,
};
const INTEGER_OPS = {
  mul: Math.imul, floordiv: OPERATORS["//"], mod: OPERATORS["%"], not: (a) => ~a,
  shl: (a, n) => (n >= 0 && n < 32 ? a << n : 0),
  shr: (a, n) => Math.floor(a / 2 ** (n >= 0 && n < 32 ? n : 32)),
  pow(base, exponent) {
    if (exponent < 0) return Math.abs(base) === 1 ? base ** (exponent & 1) : 0;
    let result = 1;
    for (; exponent; exponent >>>= 1, base = Math.imul(base, base)) if (exponent & 1) result = Math.imul(result, base);
    return result;
  },
};

/** A number as a value of `type`. Integers wrap, and floats saturate. A bool is 0 or 1. */
function convert(number, type, isFloat = false) {
  if (type === "bool") return Number(Number(number) !== 0);
  if (isFloat && INTEGERS[type]) number = Math.min(Math.max(number, INTEGERS[type][0]), INTEGERS[type][1]);
  return ARRAYS[type].of(number)[0];
}

/** The names that a plan's expressions read. An unbound one is NaN, which passes no comparison. */
class Scope {
  numbers = new Map();
  floats = new Set();

  read(name, type) {
    return convert(this.numbers.get(name), type, this.floats.has(name));
  }

  evaluate(value) {
    if (typeof value === "number") return value;
    if (typeof value === "string") return this.numbers.get(value) ?? NaN;
    if (Array.isArray(value)) return OPERATORS[value[0]](...value.slice(1).map((each) => this.evaluate(each)));
    if (value.op === "const") return {"inf": Infinity, "-inf": -Infinity}[value.value] ?? Number(value.value);
    if (value.op === "scalar") return this.read(value.name, value.type);
    const apply = (INTEGERS[value.type] && INTEGER_OPS[value.op]) || OPS[value.op];
    const result = apply(...value.args.map((each) => this.evaluate(each)));
    return convert(result, value.type, value.op === "cast" && value.args[0].type === "f32");
  }
}

const product = (shape) => shape.reduce((a, b) => a * b, 1);
const padded = (bytes) => Math.max(Math.ceil(bytes / 16), 1) * 16;
const isInteger = (number, low, high) => Number.isInteger(number) && number >= low && number <= high;

function failure({error, remedy, source}, message) {
  return new ERRORS[error]([`${MANIFEST.name}: ${message}`, source, remedy].filter(Boolean).join("\n  "));
}
const shapeError = (message) => failure({error: "shape"}, message);
const deviceError = (message) => failure({error: "device"}, message);

function describeTensor(name, dtype, shape) {
  const most = MANIFEST.limits.max_elements;
  if (Math.max(product(shape), ...shape) > most) {
    throw shapeError(`${name} has the shape [${shape}], and kgen indexes at most ${most} elements`);
  }
  return {name, dtype, shape, bytes: product(shape) * ARRAYS[dtype].BYTES_PER_ELEMENT};
}

function bindArguments(args) {
  const names = MANIFEST.arguments.map((argument) => argument.name), given = new Map(Object.entries(args ?? {}));
  const unknown = [...given.keys()].find((name) => !names.includes(name));
  if (unknown !== undefined) throw shapeError(`there is no argument ${unknown}; the arguments are ${names.join(", ")}`);
  const scope = new Scope(), tensors = new Map();
  for (const {name, kind, dtype, shape, symbols, written, range} of MANIFEST.arguments) {
    const value = given.get(name);
    if (value === undefined) throw shapeError(`the argument ${name} is missing`);
    if (kind === "scalar") {
      const wanted = dtype === "bool" ? "boolean" : "number";
      if (typeof value !== wanted) throw shapeError(`${name} must be a ${wanted}, not a ${typeof value}`);
      if (range && !isInteger(value, ...range)) {
        throw shapeError(`${name} is ${value}, and must be an integer from ${range[0]} to ${range[1]}`);
      }
      if (!range && dtype !== "bool") scope.floats.add(name);
      scope.numbers.set(name, Number(value));
      continue;
    }
    const extents = value?.shape;
    const isShape = Array.isArray(extents) && [...extents].every((extent) => isInteger(extent, 0, Infinity));
    if (!isShape || extents.length !== shape.length) {
      const type = `${dtype}[${shape.join(", ")}]`;
      throw shapeError(`${name} is ${type}, so its shape must be ${shape.length} whole numbers, not [${extents}]`);
    }
    symbols.forEach((symbol, d) => scope.numbers.set(symbol, extents[d]));
    tensors.set(name, {...describeTensor(name, dtype, [...extents]), given: value, written});
  }
  return {scope, tensors};
}

/** What keeps a device from running a plan, if anything does. */
function lackOf(device, {features, limits}) {
  const missing = features.find((name) => !device.features.has(name));
  if (missing) return `it needs the feature ${missing}. Ask for it in requestDevice`;
  const needs = {
    maxComputeInvocationsPerWorkgroup: limits.threads, maxComputeWorkgroupSizeX: limits.threads,
    maxComputeWorkgroupStorageSize: limits.shared_bytes, maxStorageBuffersPerShaderStage: limits.bindings,
  };
  for (const [limit, need] of Object.entries(needs)) {
    const most = device.limits[limit];
    if (most < need) return `it needs a ${limit} of ${need}, and the device has ${most}`;
  }
  const lanes = device.adapterInfo?.subgroupMinSize ?? 4;
  return limits.subgroup_width > lanes ? `it needs subgroups of ${limits.subgroup_width}, not ${lanes}` : null;
}

/** Gives the result of `work`, or rejects with what the device objected to while it ran. */
async function watched(device, work) {
  const kinds = ["validation", "out-of-memory", "internal"];
  kinds.forEach((kind) => device.pushErrorScope(kind));
  let result, errors;
  try {
    result = work();
  } finally {
    errors = Promise.all(kinds.map(() => device.popErrorScope()));
  }
  const [outcome] = await Promise.allSettled([result]), error = (await errors).find(Boolean) ?? outcome.reason;
  if (error) throw deviceError(error.message);
  return outcome.value;
}

async function buildDispatch(device, {file, entry_point, bindings, uniforms}) {
  const entry = (binding, buffer) => ({binding, visibility: GPUShaderStage.COMPUTE, buffer});
  const entries = bindings.map((b) => entry(b.binding, {type: b.access === "read" ? "read-only-storage" : "storage"}));
  if (uniforms) entries.push(entry(uniforms.binding, {type: "uniform", hasDynamicOffset: true}));
  const layout = device.createBindGroupLayout({entries});
  const pipeline = await device.createComputePipelineAsync({
    label: file,
    layout: device.createPipelineLayout({bindGroupLayouts: [layout]}),
    compute: {module: device.createShaderModule({label: file, code: SHADERS[file]}), entryPoint: entry_point},
  });
  return {layout, pipeline};
}

/** One call, checked and worked out in full before anything reaches the device. */
class Call {
  launches = [];

  constructor(device, variants, args) {
    const {scope, tensors} = bindArguments(args);
    const fits = ({multiples = {}}) => Object.entries(multiples).every(([name, n]) => scope.evaluate(name) % n === 0);
    const plan = variants.find(fits);
    Object.assign(this, {device, scope, tensors, plan});
    if (plan.flag) scope.numbers.set(plan.flag.base, plan.firstFault + 1);
    for (const {name, value} of plan.values) {
      scope.numbers.set(name, scope.evaluate(value));
      if (value.type === "f32") scope.floats.add(name);
    }
    for (const check of plan.checks) {
      if (scope.evaluate(check.condition)) continue;
      const show = (match, n) => (n ? scope.evaluate(check.shown[n]) : match[0]);
      throw failure(check, check.message.replace(/\{\{|\}\}|\{(\d+)\}/g, show));
    }
    this.checkRanges();
    for (const {name, dtype, shape} of plan.tensors) {
      tensors.set(name, describeTensor(name, dtype, shape.map((extent) => Math.max(scope.evaluate(extent), 0))));
    }
    this.checkSizes();
    this.expand(plan.steps);
  }

  checkRanges() {
    const most = this.plan.limits.max_elements;
    const count = this.plan.ranges.map((range) => this.scope.evaluate(range)).find((count) => count > most);
    if (count) throw shapeError(`it would count to ${count}, and kgen's indices end at ${most}`);
  }

  checkSizes() {
    const {limits} = this.device, page = this.plan.limits.max_binding_bytes;
    const bindings = this.plan.dispatches.flatMap((dispatch) => dispatch.bindings);
    for (const {name, bytes} of this.tensors.values()) {
      const starts = bindings.filter((binding) => binding.tensor === name).map((binding) => binding.first_byte);
      const excess = [
        [padded(bytes) > limits.maxBufferSize, `the device's maxBufferSize is ${limits.maxBufferSize}`],
        [starts.length && bytes > Math.max(...starts) + page, `the bundle binds at most ${Math.max(...starts) + page}`],
        [
          starts.length && Math.min(padded(bytes), page) > limits.maxStorageBufferBindingSize,
          `the device's maxStorageBufferBindingSize is ${limits.maxStorageBufferBindingSize}`,
        ],
      ].find(([exceeds]) => exceeds);
      if (excess) throw deviceError(`${name} takes ${bytes} bytes, and ${excess[1]}`);
    }
  }

  expand(steps) {
    const {scope, plan} = this;
    for (const step of steps) {
      if (step.steps) {
        const stop = scope.evaluate(step.stop);
        for (let count = scope.evaluate(step.start); step.step > 0 ? count < stop : count > stop; count += step.step) {
          scope.numbers.set(step.counter, count);
          this.checkRanges();
          this.expand(step.steps);
        }
        continue;
      }
      const {grid, uniforms} = plan.dispatches[step.dispatch], [x, y] = grid.map((extent) => scope.evaluate(extent));
      const most = Math.min(plan.limits.max_groups, this.device.limits.maxComputeWorkgroupsPerDimension);
      if (x <= 0 || y <= 0) continue;
      if (Math.max(x, y) > most) throw deviceError(`it needs ${x} by ${y} workgroups, and the limit is ${most}`);
      const values = uniforms?.fields.map(({name, type}) => scope.read(name, type));
      this.launches.push({number: step.dispatch, x, y, values});
    }
  }

  /** Every tensor has its `buffer` by now. Gives the uniform buffer, which is the caller's to destroy. */
  record(encoder, launches, flag) {
    const {device, plan} = this, alignment = device.limits.minUniformBufferOffsetAlignment;
    const largest = Math.max(1, ...plan.dispatches.map((dispatch) => dispatch.uniforms?.size ?? 0));
    const stride = Math.ceil(largest / alignment) * alignment, size = stride * Math.max(launches.length, 1);
    const block = device.createBuffer({size, usage: GPUBufferUsage.UNIFORM, mappedAtCreation: true});
    const view = new DataView(block.getMappedRange()), groups = [];
    const pass = encoder.beginComputePass({label: MANIFEST.name});
    launches.forEach(({number, x, y, values}, place) => {
      const {uniforms} = plan.dispatches[number];
      uniforms?.fields.forEach(({type, offset}, n) => view[SETTERS[type]](place * stride + offset, values[n], true));
      groups[number] ??= this.bindGroup(number, block, flag);
      pass.setPipeline(plan.built[number].pipeline);
      pass.setBindGroup(0, groups[number], uniforms ? [place * stride] : []);
      pass.dispatchWorkgroups(x, y);
    });
    pass.end();
    block.unmap();
    return block;
  }

  bindGroup(number, block, flag) {
    const {plan} = this, {bindings, uniforms} = plan.dispatches[number];
    const entries = bindings.map(({binding, tensor, first_byte}) => {
      const {buffer, bytes} = this.tensors.get(tensor) ?? {buffer: flag, bytes: 4};
      // A page past the tensor's end is never touched, but it needs a buffer that no other binding writes.
      if (first_byte && first_byte >= bytes) {
        return {binding, resource: {buffer: this.device.createBuffer({size: 16, usage: GPUBufferUsage.STORAGE})}};
      }
      const size = Math.min(padded(bytes) - first_byte, plan.limits.max_binding_bytes);
      return {binding, resource: {buffer, offset: first_byte, size}};
    });
    if (uniforms) entries.push({binding: uniforms.binding, resource: {buffer: block, size: uniforms.size}});
    return this.device.createBindGroup({layout: plan.built[number].layout, entries});
  }
}

function hostBytes({name, dtype, shape, given: {data}}) {
  const wanted = ARRAYS[dtype].name;
  if (!ArrayBuffer.isView(data) || ![wanted, ALSO_ACCEPTED[dtype]].includes(data[Symbol.toStringTag])) {
    throw shapeError(`${name} is ${dtype}, so its data must be a ${wanted}, not ${data?.constructor?.name}`);
  }
  if (data.length !== product(shape)) {
    throw shapeError(`${name} has ${data.length} elements, but its shape [${shape}] has ${product(shape)}`);
  }
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

function checkedBuffer({name, bytes}, buffer) {
  if (!(buffer?.usage & GPUBufferUsage.STORAGE)) throw shapeError(`${name} needs a GPUBuffer with the STORAGE usage`);
  if (buffer.size < padded(bytes)) {
    throw shapeError(`${name} needs a buffer of ${padded(bytes)} bytes (a multiple of 16), not ${buffer.size}`);
  }
  return buffer;
}

function refuseOverlap(tensors, overlap) {
  for (const a of tensors) {
    const b = tensors.find((other) => other !== a && overlap(a, other));
    if (b) throw shapeError(`${a.name} is written, and shares memory with ${b.name}`);
  }
}

class Kernel {
  #device;
  #variants;
  #faults = [];
  #flag = null;
  #scratch = new Map();

  constructor(device, variants) {
    this.#device = device;
    this.#variants = variants;
    for (const plan of variants) {
      plan.firstFault = this.#faults.length;
      this.#faults.push(...(plan.flag?.faults ?? []));
    }
  }

  #allocate(bytes, mappedAtCreation = false) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return this.#device.createBuffer({size: padded(bytes), usage, mappedAtCreation});
  }

  async #read(buffer, bytes) {
    const device = this.#device, size = padded(bytes), encoder = device.createCommandEncoder();
    const staging = device.createBuffer({size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST});
    try {
      encoder.copyBufferToBuffer(buffer, 0, staging, 0, size);
      device.queue.submit([encoder.finish()]);
      await staging.mapAsync(GPUMapMode.READ);
      return staging.getMappedRange().slice(0, bytes);
    } finally {
      staging.destroy();
    }
  }

  #raise(word) {
    const fault = this.#faults[new Uint32Array(word)[0] - 1];
    if (fault) throw failure(fault, fault.message);
  }

  async run(args) {
    const device = this.#device, call = new Call(device, this.#variants, args), {plan, tensors} = call, owned = [];
    const given = [...tensors.values()].filter((tensor) => tensor.given);
    for (const tensor of given) tensor.host = hostBytes(tensor);
    refuseOverlap(given.filter((tensor) => tensor.written && tensor.bytes), ({host: a}, {host: b}) =>
      a.buffer === b.buffer && a.byteOffset < b.byteOffset + b.length && b.byteOffset < a.byteOffset + a.length);
    const wanted = [...tensors.values()].filter((tensor) => tensor.written || plan.results.includes(tensor.name));
    const launch = () => {
      for (const tensor of tensors.values()) {
        owned.push(tensor.buffer = this.#allocate(tensor.bytes, Boolean(tensor.host)));
        if (!tensor.host) continue;
        new Uint8Array(tensor.buffer.getMappedRange()).set(tensor.host);
        tensor.buffer.unmap();
      }
      const flag = this.#allocate(4);
      owned.push(flag);
      for (let first = 0; first < call.launches.length; first += LAUNCHES_PER_SUBMISSION) {
        const encoder = device.createCommandEncoder();
        owned.push(call.record(encoder, call.launches.slice(first, first + LAUNCHES_PER_SUBMISSION), flag));
        device.queue.submit([encoder.finish()]);
      }
      return Promise.all([this.#read(flag, 4), ...wanted.map(({buffer, bytes}) => this.#read(buffer, bytes))]);
    };
    const [word, ...contents] = await watched(device, launch).finally(() => owned.forEach((each) => each.destroy()));
    this.#raise(word);
    wanted.forEach((tensor, n) => {
      tensor.data = new ARRAYS[tensor.dtype](contents[n]);
      if (tensor.written) tensor.host.set(new Uint8Array(contents[n]));
    });
    return plan.results.map((name) => tensors.get(name)).map(({data, shape}) => ({data, shape}));
  }

  encode(encoder, args, outputs = []) {
    const call = new Call(this.#device, this.#variants, args), {plan} = call, tensors = [...call.tensors.values()];
    for (const tensor of tensors) {
      const output = outputs[plan.results.indexOf(tensor.name)];
      if (tensor.given && output) throw shapeError(`${tensor.name} is returned in place, so it takes no output buffer`);
      if (tensor.given || output) tensor.buffer = checkedBuffer(tensor, output ?? tensor.given.buffer);
    }
    refuseOverlap(tensors.filter((tensor) => tensor.buffer), (a, b) => (a.written ?? true) && a.buffer === b.buffer);
    for (const tensor of tensors.filter(({buffer}) => !buffer)) {
      const kept = this.#scratch.get(tensor.name);
      tensor.buffer = kept?.size >= padded(tensor.bytes) ? kept : this.#allocate(tensor.bytes);
      // A scratch buffer that is outgrown may still be in an encoder, so it is left to the garbage collector.
      if (!plan.results.includes(tensor.name)) this.#scratch.set(tensor.name, tensor.buffer);
    }
    if (plan.flag) this.#flag ??= this.#allocate(4);
    call.record(encoder, call.launches, this.#flag);
    return plan.results.map((name) => call.tensors.get(name)).map(({buffer, shape}) => ({buffer, shape}));
  }

  async check() {
    if (!this.#flag) return;
    this.#raise(await watched(this.#device, () => {
      const word = this.#read(this.#flag, 4);
      this.#device.queue.writeBuffer(this.#flag, 0, new Uint32Array(1));
      return word;
    }));
  }

  destroy() {
    for (const buffer of [...this.#scratch.values(), this.#flag]) buffer?.destroy();
    this.#scratch.clear();
    this.#flag = null;
  }
}

export default async function load(device) {
  if (!device?.createShaderModule) throw deviceError("load needs a GPUDevice, from adapter.requestDevice()");
  const lack = lackOf(device, MANIFEST);
  if (lack) throw deviceError(lack);
  // For each set of multiples, only the best plan that the device can run is ever picked.
  const usable = [...MANIFEST.variants, MANIFEST].filter((plan) => !lackOf(device, plan));
  const key = (plan) => JSON.stringify(plan.multiples ?? {});
  const plans = usable.filter((plan) => usable.find((other) => key(other) === key(plan)) === plan);
  const build = async (plan) => {
    return {...plan, built: await Promise.all(plan.dispatches.map((dispatch) => buildDispatch(device, dispatch)))};
  };
  return new Kernel(device, await watched(device, () => Promise.all(plans.map(build))));
}
