// Runs a test's JavaScript on Dawn itself, which has the experimental features that Chromium's software adapter lacks.
// Its arguments are a bundle's module, and the body of a function that sees `adapter`, `load` and `features`.
const {pathToFileURL} = require("url");

(async () => {
  const webgpu = await import(pathToFileURL(require.resolve("webgpu")));
  Object.assign(globalThis, webgpu.globals);
  globalThis.gpu = webgpu.create(["enable-dawn-features=allow_unsafe_apis"]);
  const {load, features} = await import(pathToFileURL(process.argv[2]));
  const body = new (async () => {}).constructor("adapter", "load", "features", process.argv[3]);
  process.stdout.write(JSON.stringify(await body(await gpu.requestAdapter(), load, features)), () => process.exit(0));
})();
