// The loaded kernel or model: the buffers that it keeps, and its methods.

// How many calls are kept worked out, and how many bind groups of each dispatch.
const MOST_CALLS = 64, MOST_BIND_GROUPS = 8;
// A buffer that is outgrown is made this much larger, so that a growing sequence seldom needs a new one.
const GROWTH = 1.5;

/** The bytes of a tensor that is given on the host. Tokenisers give 64-bit integers, which are taken for i32. */
function hostBytes({name, dtype, shape, written}, data) {
  if (dtype === "i32" && !written && data?.[Symbol.toStringTag] === "BigInt64Array") {
    const wide = data.find((number) => number !== BigInt.asIntN(32, number));
    if (wide !== undefined) throw shapeError(`${name} holds ${wide}, which does not fit i32`);
    data = Int32Array.from(data, Number);
  }
  const wanted = ARRAYS[dtype].name;
  if (!ArrayBuffer.isView(data) || ![wanted, ALSO_ACCEPTED[dtype]].includes(data[Symbol.toStringTag])) {
    throw shapeError(`${name} is ${dtype}, so its data must be a ${wanted}, not ${data?.constructor?.name}`);
  }
  if (data.length !== product(shape)) {
    throw shapeError(`${name} has ${data.length} elements, but its shape [${shape}] has ${product(shape)}`);
  }
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

/** Gives the caller's buffer for a tensor back, once it is known to suit it. */
function checkedBuffer({name, bytes}, buffer) {
  if (!(buffer?.usage & GPUBufferUsage.STORAGE)) throw shapeError(`${name} needs a GPUBuffer with the STORAGE usage`);
  if (buffer.size < padded(bytes)) {
    throw shapeError(`${name} needs a buffer of ${padded(bytes)} bytes (a multiple of 16), not ${buffer.size}`);
  }
  return buffer;
}

/** Refuses the first pair of tensors for which `overlaps(written, other)` holds. */
function refuseOverlap(tensors, overlaps) {
  for (const a of tensors) {
    const b = tensors.find((other) => other !== a && overlaps(a, other));
    if (b) throw shapeError(`${a.name} is written, and shares memory with ${b.name}`);
  }
}

/** Refuses a buffer that a call would write and also use for another tensor. */
function refuseSharedBuffers(tensors, buffers) {
  const given = [...buffers.keys()].map((name) => tensors.get(name));
  refuseOverlap(given, (a, b) => (a.written ?? true) && buffers.get(a.name) === buffers.get(b.name));
}

/** Whether two views share any bytes. */
function overlap(a, b) {
  return a.buffer === b.buffer && a.byteOffset < b.byteOffset + b.length && b.byteOffset < a.byteOffset + a.length;
}

/** Adds an entry to a Map, and drops the oldest if it then has more than `most`. */
function remember(map, key, value, most) {
  map.set(key, value);
  if (map.size > most) map.delete(map.keys().next().value);
  return value;
}

/** What `load` gives. Its public methods are described in the module's .d.ts file. */
class Kernel {
  #device;
  #plans;
  /** The weights and the state, by name. */
  #resident;
  #faults = [];
  #flagBytes;
  #calls = new Map();
  /** The buffers that last from call to call, by what they are for. */
  #kept = new Map();
  /** Those of them that may be in an encoder which is not submitted yet. */
  #encoded = new WeakSet();
  /** A number for each buffer, from which the key of a bind group is made. */
  #numbers = new WeakMap();
  #count = 0;
  /** The call whose uniforms are in the buffer that `run` uses. */
  #latest = null;
  /** The flag of each plan's setup, until it is known to hold no fault. */
  #setupFlags = new Map();
  /** The plans that have been encoded since the last check. */
  #unchecked = new Set();

  constructor(device, plans, resident) {
    this.#device = device;
    this.#plans = plans;
    this.#resident = resident;
    for (const plan of plans.flatMap((plan) => (plan.setup ? [plan, plan.setup] : plan))) {
      plan.firstFault = this.#faults.length;
      this.#faults.push(...(plan.flag?.faults ?? []));
    }
    this.#flagBytes = flagBytes(this.#faults);
  }

  /** Checks the arguments, and gives the Call for them, which is worked out only once. */
  #call(args) {
    if (!this.#resident) throw deviceError("its weights have been destroyed; load it again");
    const key = checkArguments(args);
    return this.#calls.get(key) ?? remember(this.#calls, key, planCall(this.#device, this.#plans, args), MOST_CALLS);
  }

  /** Gives a buffer of at least so many bytes. It is the same one for each `purpose` until that outgrows it. */
  #keep(purpose, bytes, usage) {
    const device = this.#device, old = this.#kept.get(purpose);
    if (old?.size >= padded(bytes)) return old;
    if (old) {
      bytes = Math.max(bytes, Math.min(Math.floor(old.size * GROWTH), device.limits.maxBufferSize - 16));
      // One that may still be in an encoder is left to the garbage collector.
      if (!this.#encoded.has(old)) old.destroy();
      this.#forgetBindGroups();
    }
    const buffer = usage ? device.createBuffer({size: padded(bytes), usage}) : allocate(device, bytes);
    this.#kept.set(purpose, buffer);
    return buffer;
  }

  #forgetBindGroups() {
    for (const plan of this.#plans) for (const dispatch of plan.dispatches) dispatch.groups.clear();
  }

  /** What a binding sees: the buffer of its tensor, among the call's `buffers` or those that stay on the device. */
  #resource({plan, tensors, scope}, buffers, {binding, tensor: name, first_byte, offset: offsetName}) {
    const first = offsetName ? first_byte + scope.evaluate(offsetName) : first_byte;
    const page = Math.min(plan.limits.max_binding_bytes, this.#device.limits.maxStorageBufferBindingSize);
    const tensor = tensors.get(name) ?? plan.precomputed?.get(name) ?? this.#resident.get(name);
    // A page past the tensor's end is never touched, but it needs a buffer that no other binding writes.
    if (first && first >= tensor.bytes) return {buffer: this.#keep(`page ${binding}`, 0), offset: 0, size: 16};
    const part = tensor?.parts?.findLast(({start}) => start <= first);
    const buffer = part?.buffer ?? buffers.get(name), offset = first - (part?.start ?? 0);
    // It goes on to the buffer's end, so that calls of other sizes can share the bind group.
    return {buffer, offset, size: Math.min(buffer.size - (buffer.size % 16) - offset, page)};
  }

  #numberOf(buffer) {
    if (!this.#numbers.has(buffer)) this.#numbers.set(buffer, this.#count++);
    return this.#numbers.get(buffer);
  }

  /** Gives the bind group of a dispatch. Calls that bind the same buffers share it. */
  #bindGroup(call, dispatch, buffers, block) {
    const {bindings, uniforms, layout, groups} = dispatch;
    const resources = bindings.map((binding) => this.#resource(call, buffers, binding));
    if (uniforms) resources.push({buffer: block, size: uniforms.size});
    let key = resources.map(({buffer}) => this.#numberOf(buffer)).join();
    if (dispatch.hasOffsets) key += `;${resources.map(({offset}) => offset)}`;
    if (groups.has(key)) return groups.get(key);
    const entries = resources.map((resource, n) => ({binding: (bindings[n] ?? uniforms).binding, resource}));
    return remember(groups, key, this.#device.createBindGroup({layout, entries}), MOST_BIND_GROUPS);
  }

  /** Records launches. `buffers` has those of the call's tensors and of its flag, and `block` has its uniforms. */
  #record(encoder, call, launches, buffers, block) {
    const pass = encoder.beginComputePass({label: MANIFEST.name});
    for (const {dispatch, x, y, offsets} of launches) {
      pass.setPipeline(dispatch.pipeline);
      pass.setBindGroup(0, this.#bindGroup(call, dispatch, buffers, block), offsets);
      pass.dispatchWorkgroups(x, y);
    }
    pass.end();
  }

  /** Uploads the uniforms if they have changed, and submits the launches of a call. */
  #submit(call, buffers) {
    const device = this.#device, before = this.#kept.get("uniforms");
    const block = this.#keep("uniforms", call.uniforms.byteLength, GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST);
    if (call !== this.#latest || block !== before) write(device, block, 0, new Uint8Array(call.uniforms));
    this.#latest = call;
    for (const launches of call.submissions()) {
      const encoder = device.createCommandEncoder();
      this.#record(encoder, call, launches, buffers, block);
      device.queue.submit([encoder.finish()]);
    }
  }

  /** Computes what a plan needs that depends on the weights alone, before its first call. */
  #setUp(plan) {
    if (!plan.setup || plan.precomputed) return;
    const device = this.#device, call = new Call(device, plan.setup, {scope: new Scope(), tensors: new Map()});
    const tensors = [...call.tensors.values()].map((tensor) => makeResident(device, tensor, true));
    if (plan.setup.flag) this.#setupFlags.set(plan, allocate(device, this.#flagBytes));
    this.#submit(call, new Map([[plan.setup.flag?.tensor, this.#setupFlags.get(plan)]]));
    const isResult = ({name}) => plan.setup.results.includes(name);
    plan.precomputed = new Map(tensors.filter(isResult).map((tensor) => [tensor.name, tensor]));
    tensors.filter((tensor) => !isResult(tensor)).forEach(destroyResident);
  }

  /** Rejects if a plan's setup met a fault, which spoils every call that uses its results. */
  async #checkSetup(plan) {
    const device = this.#device, flag = this.#setupFlags.get(plan);
    if (!flag) return;
    const reports = await watched(device, () => read(device, flag, this.#flagBytes));
    // Another call has found it clear meanwhile, and has logged what it printed.
    if (!this.#setupFlags.has(plan)) return;
    report(this.#faults, reports);
    this.#setupFlags.delete(plan);
  }

  /** Gives each tensor of a call that has no buffer yet a kept one, or a new one if it is a result that stays. */
  #fill({plan, tensors}, buffers, resultsStay) {
    for (const {name, bytes} of tensors.values()) {
      if (buffers.has(name)) continue;
      const stays = resultsStay && plan.results.includes(name);
      buffers.set(name, stays ? allocate(this.#device, bytes) : this.#keep(`tensor ${name}`, bytes));
    }
  }

  async run(args = {}, {onDevice = false} = {}) {
    const device = this.#device, call = this.#call(args ?? {}), {plan, tensors} = call;
    const buffers = new Map(), hosts = new Map();
    for (const tensor of [...tensors.values()].filter(({isArgument}) => isArgument)) {
      const {data, buffer} = args[tensor.name];
      if (data === undefined && buffer) buffers.set(tensor.name, checkedBuffer(tensor, buffer));
      else hosts.set(tensor.name, hostBytes(tensor, data));
    }
    refuseSharedBuffers(tensors, buffers);
    const written = [...hosts.keys()].map((name) => tensors.get(name)).filter((each) => each.written && each.bytes);
    refuseOverlap(written, (a, b) => overlap(hosts.get(a.name), hosts.get(b.name)));
    const wanted = [...new Set([...written, ...(onDevice ? [] : plan.results.map((name) => tensors.get(name)))])];
    const launch = () => {
      const flag = this.#keep("flag of run", this.#flagBytes);
      if (plan.flag) write(device, flag, 0, new Uint8Array(HEAD_BYTES));
      this.#setUp(plan);
      this.#fill(call, buffers, onDevice);
      for (const [name, bytes] of hosts) write(device, buffers.get(name), 0, bytes);
      this.#submit(call, buffers.set(plan.flag?.tensor, flag));
      const contents = wanted.map(({name, bytes}) => read(device, buffers.get(name), bytes));
      return Promise.all([plan.flag && read(device, flag, this.#flagBytes), ...contents]);
    };
    const [reports, ...contents] = await watched(device, launch).catch((error) => {
      // A buffer that the device could not make must not be used again.
      this.#release();
      throw error;
    });
    await this.#checkSetup(plan);
    if (reports) report(this.#faults, reports);
    for (const tensor of written) hosts.get(tensor.name).set(new Uint8Array(contents[wanted.indexOf(tensor)]));
    return plan.results.map((name) => {
      const tensor = tensors.get(name), shape = [...tensor.shape];
      if (onDevice) return {buffer: buffers.get(name), shape};
      return {data: new ARRAYS[tensor.dtype](contents[wanted.indexOf(tensor)]), shape};
    });
  }

  encode(encoder, args, outputs = []) {
    const device = this.#device, call = this.#call(args ?? {}), {plan, tensors} = call, buffers = new Map();
    for (const tensor of tensors.values()) {
      const {name, isArgument} = tensor, output = outputs[plan.results.indexOf(name)];
      if (isArgument && output) throw shapeError(`${name} is returned in place, so it takes no output buffer`);
      if (isArgument || output) buffers.set(name, checkedBuffer(tensor, output ?? args[name].buffer));
    }
    refuseSharedBuffers(tensors, buffers);
    const flag = plan.flag ? this.#keep("flag of encode", this.#flagBytes) : null;
    this.#setUp(plan);
    this.#unchecked.add(plan);
    this.#fill(call, buffers, true);
    for (const buffer of buffers.values()) this.#encoded.add(buffer);
    // Each call has uniforms of its own here, since several may wait in one encoder.
    if (!call.block && call.uniforms.byteLength) {
      const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
      call.block = device.createBuffer({size: call.uniforms.byteLength, usage});
      write(device, call.block, 0, new Uint8Array(call.uniforms));
    }
    this.#record(encoder, call, call.launches, buffers.set(plan.flag?.tensor, flag), call.block);
    return plan.results.map((name) => ({buffer: buffers.get(name), shape: [...tensors.get(name).shape]}));
  }

  async check() {
    const device = this.#device, flag = this.#kept.get("flag of encode"), plans = [...this.#unchecked];
    this.#unchecked.clear();
    const reports = flag && await watched(device, () => {
      const content = read(device, flag, this.#flagBytes);
      write(device, flag, 0, new Uint8Array(HEAD_BYTES));
      return content;
    });
    for (const plan of plans) await this.#checkSetup(plan);
    if (reports) report(this.#faults, reports);
  }

  reset() {
    const device = this.#device, encoder = device.createCommandEncoder();
    const states = [...(this.#resident?.values() ?? [])].filter((tensor) => tensor.initial);
    for (const {buffer} of states.flatMap((state) => state.parts)) encoder.clearBuffer(buffer);
    device.queue.submit([encoder.finish()]);
    for (const state of states) for (const [offset, bytes] of state.initial) writeResident(device, state, offset, bytes);
  }

  /** Lets go of what calls have made. It is made again when it is needed. */
  #release() {
    for (const [purpose, buffer] of this.#kept) {
      if (purpose === "flag of encode") continue;
      if (!this.#encoded.has(buffer) && !purpose.startsWith("page")) buffer.destroy();
      this.#kept.delete(purpose);
    }
    for (const plan of this.#plans) plan.precomputed = null;
    this.#calls.clear();
    this.#forgetBindGroups();
  }

  destroy() {
    for (const buffer of this.#kept.values()) buffer.destroy();
    for (const {block} of this.#calls.values()) block?.destroy();
    for (const {precomputed} of this.#plans) precomputed?.forEach(destroyResident);
    this.#release();
    this.#kept.clear();
    this.#resident?.forEach(destroyResident);
    if (this.#resident?.size) this.#resident = null;
  }
}

/** Builds the first of some plans that the driver does not refuse. */
async function buildFirst(device, [plan, ...others], pipelines) {
  try {
    return await watched(device, () => buildPlan(device, plan, pipelines));
  } catch (error) {
    if (!others.length) throw error;
    return buildFirst(device, others, pipelines);
  }
}

/** Builds the pipelines that the device can use, uploads the weights, and gives a Kernel. */
export async function load(device, options = {}) {
  if (!device?.createShaderModule) throw deviceError("load needs a GPUDevice, from adapter.requestDevice()");
  const lack = lackOf(device, MANIFEST);
  if (lack) throw deviceError(lack);
  // For each set of multiples and typical sizes, only the best plan that the device will build is ever picked.
  const usable = [...MANIFEST.variants, MANIFEST].filter((plan) => suits(device, plan) && !lackOf(device, plan));
  const key = (plan) => JSON.stringify([plan.multiples ?? {}, plan.typical]);
  const rivals = [...new Set(usable.map(key))].map((each) => usable.filter((plan) => key(plan) === each));
  // The driver compiles while the weights arrive.
  const pipelines = new Map();
  const [plans, resident] = await Promise.allSettled([
    Promise.all(rivals.map((plans) => buildFirst(device, plans, pipelines))),
    MANIFEST.weights?.length ? loadWeights(device, options) : new Map(),
  ]);
  if (plans.reason) resident.value?.forEach(destroyResident);
  if (plans.reason ?? resident.reason) throw plans.reason ?? resident.reason;
  return new Kernel(device, plans.value, resident.value);
}

export default load;
