// Buffers and pipelines.

// The vendor of each family of GPUs, and how its architectures begin, as `adapter.info` names them less the hyphens.
const FAMILIES = {
  "nvidia": ["nvidia", ""], "apple": ["apple", ""], "adreno": ["qualcomm", ""],
  "amd-vega": ["amd", "gcn"], "amd-rdna2": ["amd", "rdna1", "rdna2"], "amd-rdna3": ["amd", "rdna3"],
  "amd-rdna4": ["amd", "rdna4"], "intel-xe": ["intel", "gen9", "gen11", "gen12lp", "xelpg"],
  "intel-arc": ["intel", "gen12hp"], "intel-xe2": ["intel", "xe2", "xe3"],
};

/** Whether a plan was scheduled for this device's family, or for the same one as the bundle's baseline. */
function suits(device, {machine}) {
  if (machine === MANIFEST.machine) return true;
  const [vendor, ...architectures] = FAMILIES[machine] ?? [], info = device.adapterInfo;
  const architecture = info?.architecture?.replaceAll("-", "") ?? "";
  return info?.vendor === vendor && architectures.some((start) => architecture.startsWith(start));
}

/** Says what keeps a device from running a plan, or gives null. */
function lackOf(device, plan) {
  const {limits, dispatches} = plan;
  const missing = plan.features.flatMap((name) => FEATURES[name] ?? name).find((name) => !device.features.has(name));
  if (missing) return `it needs the feature ${missing}. Ask for it in requestDevice`;
  const needs = {
    maxComputeInvocationsPerWorkgroup: limits.threads, maxComputeWorkgroupSizeX: limits.threads,
    maxComputeWorkgroupStorageSize: limits.shared_bytes, maxStorageBuffersPerShaderStage: limits.bindings,
  };
  for (const [limit, need] of Object.entries(needs)) {
    const most = device.limits[limit];
    if (most < need) return `it needs a ${limit} of ${need}, and the device has ${most}`;
  }
  const {subgroupMinSize: lanes = 4, subgroupMaxSize: mostLanes = 128} = device.adapterInfo ?? {};
  const exact = dispatches.find((dispatch) => dispatch.subgroup_width)?.subgroup_width;
  if (exact && (lanes !== exact || mostLanes !== exact)) return `it needs subgroups of exactly ${exact}`;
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
  if (error) throw error instanceof DeviceError ? error : deviceError(error.message);
  return outcome.value;
}

async function buildPipeline(device, {file, entry_point, bindings, uniforms}) {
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

/** Gives a plan with its pipelines built. `pipelines` has a promise for each shader's file, which all plans share. */
async function buildPlan(device, plan, pipelines) {
  // For each tensor, the byte at which its last binding starts.
  const lastStarts = new Map();
  for (const {tensor, first_byte} of plan.dispatches.flatMap((dispatch) => dispatch.bindings)) {
    lastStarts.set(tensor, Math.max(lastStarts.get(tensor) ?? 0, first_byte));
  }
  const build = async (dispatch) => {
    if (!pipelines.has(dispatch.file)) pipelines.set(dispatch.file, buildPipeline(device, dispatch));
    const hasOffsets = dispatch.bindings.some((binding) => binding.offset);
    return {...dispatch, ...(await pipelines.get(dispatch.file)), hasOffsets, groups: new Map()};
  };
  const [setup, ...dispatches] = await Promise.all([
    plan.setup && buildPlan(device, plan.setup, pipelines),
    ...plan.dispatches.map(build),
  ]);
  return {...plan, setup, dispatches, lastStarts};
}

function allocate(device, bytes) {
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  return device.createBuffer({size: padded(bytes), usage});
}

/** Uploads any number of bytes, though the queue takes only whole words. */
function write(device, buffer, offset, bytes) {
  const whole = bytes.length - (bytes.length % 4);
  if (whole) device.queue.writeBuffer(buffer, offset, bytes, 0, whole);
  if (whole === bytes.length) return;
  const word = new Uint8Array(4);
  word.set(bytes.subarray(whole));
  device.queue.writeBuffer(buffer, offset + whole, word);
}

/** Copies the start of a buffer to the host. The copy is submitted at once, so later work cannot change it. */
async function read(device, buffer, bytes) {
  const size = padded(bytes), encoder = device.createCommandEncoder();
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

/**
 * Gives a tensor that stays on the device its `parts`: buffers that each hold its bytes from `start` to `end`.
 * One that is larger than a buffer may be is split so that every binding of it lies within a part.
 */
function makeResident(device, tensor, isWritten) {
  const size = padded(tensor.bytes), most = device.limits.maxBufferSize, spans = [];
  if (size <= most) spans.push({start: 0, end: size});
  else {
    const plans = [MANIFEST, ...MANIFEST.variants].flatMap((plan) => (plan.setup ? [plan, plan.setup] : plan));
    const bindings = plans.flatMap((plan) => plan.dispatches).flatMap((dispatch) => dispatch.bindings);
    const starts = bindings.filter((binding) => binding.tensor === tensor.name).map((binding) => binding.first_byte);
    for (const start of starts.filter((start) => start < size).sort((a, b) => a - b)) {
      const end = Math.min(start + MANIFEST.limits.max_binding_bytes, size), last = spans.at(-1);
      if (last && end - last.start <= most) last.end = end;
      else if (end - start > most || (isWritten && last && start < last.end)) {
        throw deviceError(`${tensor.name} takes ${tensor.bytes} bytes, and the device's maxBufferSize is ${most}`);
      } else spans.push({start, end});
    }
  }
  tensor.parts = spans.map(({start, end}) => ({start, end, buffer: allocate(device, end - start)}));
  return tensor;
}

/** Uploads some of a resident tensor's bytes, from `offset` on, to each part that holds any of them. */
function writeResident(device, {parts}, offset, bytes) {
  for (const {start, end, buffer} of parts) {
    const first = Math.max(start, offset), last = Math.min(end, offset + bytes.length);
    if (first < last) write(device, buffer, first - start, bytes.subarray(first - offset, last - offset));
  }
}

function destroyResident({parts}) {
  for (const {buffer} of parts) buffer.destroy();
}
