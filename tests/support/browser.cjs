// Drives Chromium for the tests: reads one JSON request a line, and answers with {value} or {error}.
const {chromium} = require("playwright-core");

(async () => {
  const args = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-quic"];
  const browser = await chromium.launch({executablePath: process.argv[2], args});
  const page = await browser.newPage({viewport: {width: 840, height: 740}});
  const actions = {
    open: async (url) => (await page.goto(url)).status(),
    evaluate: (code, argument) => page.evaluate(`(${code})(${JSON.stringify(argument)})`),
    wait: async (code) => void (await page.waitForFunction(code, null, {timeout: 120000})),
    fill: (selector, value) => page.fill(selector, value),
    upload: (selector, path) => page.setInputFiles(selector, path),
    screenshot: async (path) => void (await page.screenshot({path, fullPage: true})),
  };
  for await (const line of require("readline").createInterface({input: process.stdin})) {
    const [action, ...rest] = JSON.parse(line);
    const answer = await actions[action](...rest).then((value) => ({value}), (error) => ({error: error.message}));
    console.log(JSON.stringify(answer));
  }
  await browser.close();
})();
