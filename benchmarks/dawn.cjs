// Prints the median seconds of a bundle's call on Dawn, and those that the host takes to encode it.
// dawn.py gives it the module, and the shape of each argument.
// It reads input0.bin and so on from the current folder, and writes result.bin there.
const fs = require("fs");
const {pathToFileURL} = require("url");

const TOGGLES = "enable-dawn-features=allow_unsafe_apis,vulkan_enable_f16_on_nvidia";
const WARM_MILLISECONDS = 200, ROUNDS = 7, CALLS_A_ROUND = 5, ENCODES_A_ROUND = 300;

async function openDevice(features) {
  const webgpu = await import(pathToFileURL(require.resolve("webgpu")));
  Object.assign(globalThis, webgpu.globals);
  // Dawn crashes if this object is collected.
  globalThis.gpu = webgpu.create([TOGGLES, "disable-dawn-features=timestamp_quantization"]);
  const adapter = await gpu.requestAdapter();
  return adapter.requestDevice({
    requiredFeatures: ["timestamp-query", ...features.filter((name) => adapter.features.has(name))],
    requiredLimits: {maxComputeWorkgroupStorageSize: adapter.limits.maxComputeWorkgroupStorageSize},
  });
}

/** Submits an encoder, and gives what a buffer then holds. */
async function finishAndRead(device, encoder, buffer) {
  const copy = device.createBuffer({size: buffer.size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST});
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(GPUMapMode.READ);
  return copy.getMappedRange().slice(0);
}

/** Gives the seconds from the start of the first pass that `record` begins to the end of its last. */
async function secondsOf(device, record) {
  const querySet = device.createQuerySet({type: "timestamp", count: 2}), encoder = device.createCommandEncoder();
  const stamps = device.createBuffer({size: 16, usage: GPUBufferUsage.QUERY_RESOLVE | GPUBufferUsage.COPY_SRC});
  encoder.beginComputePass({timestampWrites: {querySet, endOfPassWriteIndex: 0}}).end();
  record(encoder);
  encoder.beginComputePass({timestampWrites: {querySet, endOfPassWriteIndex: 1}}).end();
  encoder.resolveQuerySet(querySet, 0, 2, stamps, 0);
  const [start, end] = new BigUint64Array(await finishAndRead(device, encoder, stamps));
  return Number(end - start) * 1e-9;
}

/** Gives the host's seconds for one `encode`, into an encoder that is never submitted. */
function secondsToEncode(device, encode) {
  const encoder = device.createCommandEncoder(), start = performance.now();
  for (let call = 0; call < ENCODES_A_ROUND; call++) encode(encoder);
  return ((performance.now() - start) * 1e-3) / ENCODES_A_ROUND;
}

const median = (times) => times.sort((a, b) => a - b)[times.length >> 1];

(async () => {
  const {load, features} = await import(pathToFileURL(process.argv[2]));
  const device = await openDevice(features), kernel = await load(device), args = {};
  for (const [number, [name, shape]] of Object.entries(JSON.parse(process.argv[3])).entries()) {
    const data = fs.readFileSync(`input${number}.bin`);
    const buffer = device.createBuffer({size: data.length, usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST});
    device.queue.writeBuffer(buffer, 0, data);
    args[name] = {buffer, shape};
  }
  const encoder = device.createCommandEncoder(), [{buffer: result}] = kernel.encode(encoder, args);
  fs.writeFileSync("result.bin", new Uint8Array(await finishAndRead(device, encoder, result)));

  const encode = (encoder) => kernel.encode(encoder, args, [result]);
  const round = (encoder) => Array.from({length: CALLS_A_ROUND}, () => encode(encoder));
  const times = [];
  for (const start = Date.now(); Date.now() - start < WARM_MILLISECONDS; ) await secondsOf(device, round);
  while (times.length < ROUNDS) times.push((await secondsOf(device, round)) / CALLS_A_ROUND);
  const encoding = Array.from({length: ROUNDS}, () => secondsToEncode(device, encode));
  process.stdout.write(JSON.stringify([median(times), median(encoding)]), () => process.exit(0));
})();
