// Checks the arguments of a call, and works out its tensors and launches. Nothing here touches the device.

// A submission ends at this many launches, or once they are estimated to take this long. That keeps it short of the
// driver's watchdog, and lets the page draw.
const LAUNCHES_PER_SUBMISSION = 128, SECONDS_PER_SUBMISSION = 0.005;

const product = (shape) => shape.reduce((a, b) => a * b, 1);
/** The size of the buffer for a tensor of so many bytes. Shaders may touch all of its last 16. */
const padded = (bytes) => Math.max(Math.ceil(bytes / 16), 1) * 16;
const isInteger = (number, low, high) => Number.isInteger(number) && number >= low && number <= high;

function describeTensor(name, dtype, shape) {
  const most = MANIFEST.limits.max_elements;
  if (Math.max(product(shape), ...shape) > most) {
    throw shapeError(`${name} has the shape [${shape}], and kgen indexes at most ${most} elements`);
  }
  return {name, dtype, shape, bytes: product(shape) * ARRAYS[dtype].BYTES_PER_ELEMENT};
}

/** Refuses arguments that do not fit the signature. Gives a key, which calls with the same launches share. */
function checkArguments(args) {
  const names = MANIFEST.arguments.map((argument) => argument.name);
  const unknown = Object.keys(args).find((name) => !names.includes(name));
  if (unknown !== undefined) throw shapeError(`there is no argument ${unknown}; the arguments are ${names.join(", ")}`);
  let key = "";
  for (const {name, kind, dtype, shape, range} of MANIFEST.arguments) {
    const value = Object.hasOwn(args, name) ? args[name] : undefined;
    if (value === undefined) throw shapeError(`the argument ${name} is missing`);
    if (kind === "scalar") {
      const wanted = dtype === "bool" ? "boolean" : "number";
      if (typeof value !== wanted) throw shapeError(`${name} must be a ${wanted}, not a ${typeof value}`);
      if (range && !isInteger(value, ...range)) {
        throw shapeError(`${name} is ${value}, and must be an integer from ${range[0]} to ${range[1]}`);
      }
      key += Object.is(value, -0) ? "-0;" : `${value};`;
      continue;
    }
    const extents = value?.shape;
    const isShape = Array.isArray(extents) && [...extents].every((extent) => isInteger(extent, 0, Infinity));
    if (!isShape || extents.length !== shape.length) {
      const type = `${dtype}[${shape.join(", ")}]`;
      throw shapeError(`${name} is ${type}, so its shape must be ${shape.length} whole numbers, not [${extents}]`);
    }
    key += `${extents};`;
  }
  return key;
}

/** Gives a scope with the extents and scalars of checked arguments, and a description of each tensor. */
function bindArguments(args) {
  const scope = new Scope(), tensors = new Map();
  for (const {name, kind, dtype, symbols, written, range} of MANIFEST.arguments) {
    if (kind === "scalar") {
      if (!range && dtype !== "bool") scope.floats.add(name);
      scope.numbers.set(name, Number(args[name]));
      continue;
    }
    const shape = [...args[name].shape];
    symbols.forEach((symbol, d) => scope.numbers.set(symbol, shape[d]));
    tensors.set(name, {...describeTensor(name, dtype, shape), isArgument: true, written});
  }
  return {scope, tensors};
}

/** Plans a call by the nearest plan that takes it, in typical sizes. If none does, it throws the nearest one's error. */
function planCall(device, plans, args) {
  const {scope} = bindArguments(args);
  const fits = ({multiples = {}}) => Object.entries(multiples).every(([name, n]) => scope.evaluate(name) % n === 0);
  const octaves = ([name, value]) => Math.abs(Math.log2(Math.max(scope.evaluate(name), 1) / Math.max(value, 1)));
  const distance = ({typical = {}}) => Object.entries(typical).map(octaves).reduce((a, b) => a + b, 0);
  const tried = new Set();
  let refusal;
  for (const plan of plans.filter(fits).sort((a, b) => distance(a) - distance(b))) {
    // Plans for the same sizes have the same checks.
    if (tried.has(JSON.stringify(plan.typical))) continue;
    tried.add(JSON.stringify(plan.typical));
    try {
      return new Call(device, plan, bindArguments(args));
    } catch (error) {
      refusal ??= error;
    }
  }
  throw refusal;
}

/** A plan, worked out for some shapes and scalars: its tensors, its launches, and the bytes of their uniforms. */
class Call {
  launches = [];

  constructor(device, plan, {scope, tensors}) {
    Object.assign(this, {device, scope, tensors, plan});
    if (plan.flag) scope.numbers.set(plan.flag.base, DETAILED + plan.firstFault);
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
    this.packUniforms();
  }

  /** Refuses a call whose loops would count further than an i32 can. */
  checkRanges() {
    const most = this.plan.limits.max_elements;
    const count = this.plan.ranges.map((range) => this.scope.evaluate(range)).find((count) => count > most);
    if (count) throw shapeError(`it would count to ${count}, and kgen's indices end at ${most}`);
  }

  /** Refuses a tensor that is larger than the device or the plan can bind. */
  checkSizes() {
    const {limits} = this.device, page = this.plan.limits.max_binding_bytes;
    for (const {name, bytes} of this.tensors.values()) {
      const last = this.plan.lastStarts.get(name), isBound = last !== undefined;
      const excess = [
        [padded(bytes) > limits.maxBufferSize, `the device's maxBufferSize is ${limits.maxBufferSize}`],
        [isBound && bytes > last + page, `the bundle binds at most ${last + page}`],
        [
          isBound && Math.min(padded(bytes), page) > limits.maxStorageBufferBindingSize,
          `the device's maxStorageBufferBindingSize is ${limits.maxStorageBufferBindingSize}`,
        ],
      ].find(([exceeds]) => exceeds);
      if (excess) throw deviceError(`${name} takes ${bytes} bytes, and ${excess[1]}`);
    }
  }

  /** Adds the launches of some steps, with each repeat unrolled. */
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
      const dispatch = plan.dispatches[step.dispatch], [x, y] = dispatch.grid.map((extent) => scope.evaluate(extent));
      const most = Math.min(plan.limits.max_groups, this.device.limits.maxComputeWorkgroupsPerDimension);
      if (x <= 0 || y <= 0) continue;
      if (Math.max(x, y) > most) throw deviceError(`it needs ${x} by ${y} workgroups, and the limit is ${most}`);
      const values = dispatch.uniforms?.fields.map(({name, type}) => scope.read(name, type));
      this.launches.push({dispatch, x, y, values, offsets: []});
    }
  }

  /** Lays the uniforms of all launches out in one block, and gives each launch its offset there. */
  packUniforms() {
    const alignment = this.device.limits.minUniformBufferOffsetAlignment;
    const packed = this.launches.filter((launch) => launch.values);
    let size = 0;
    for (const launch of packed) {
      launch.offsets.push(size);
      size += Math.ceil(launch.dispatch.uniforms.size / alignment) * alignment;
    }
    this.uniforms = new ArrayBuffer(size);
    const view = new DataView(this.uniforms);
    for (const {dispatch, values, offsets} of packed) {
      dispatch.uniforms.fields.forEach(({type, offset}, n) => view[SETTERS[type]](offsets[0] + offset, values[n], true));
    }
  }

  /** The launches, in groups that each make one submission. */
  submissions() {
    const groups = [[]];
    let seconds = 0;
    for (const launch of this.launches) {
      if (groups.at(-1).length === LAUNCHES_PER_SUBMISSION || seconds > SECONDS_PER_SUBMISSION) {
        groups.push([]);
        seconds = 0;
      }
      groups.at(-1).push(launch);
      const {estimate} = launch.dispatch;
      if (estimate) seconds += (estimate.seconds * launch.x * launch.y) / Math.max(estimate.groups, 1);
    }
    return groups;
  }
}
