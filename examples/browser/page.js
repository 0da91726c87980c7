import loadAttention from "./attention.js";
import loadSharpen from "./sharpen.js";

const [WIDTH, HEIGHT, SHRINK] = [384, 216, 8];
const element = (id) => document.getElementById(id);

/** The arguments and the result of each kernel's latest run. */
export const latest = {};

function pixelsOf(width, height, draw) {
  const context = new OffscreenCanvas(width, height).getContext("2d");
  draw(context);
  return context.getImageData(0, 0, width, height);
}

function show(id, data, width, height) {
  const canvas = Object.assign(element(id), {width, height});
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(data), width), 0, 0);
}

function drawLandscape(context) {
  const sky = context.createLinearGradient(0, 0, 0, HEIGHT);
  sky.addColorStop(0, "#35589c");
  sky.addColorStop(0.7, "#f0a878");
  context.fillStyle = sky;
  context.fillRect(0, 0, WIDTH, HEIGHT);
  context.filter = "blur(1px)";
  context.fillStyle = "#fbe9a8";
  context.arc(280, 70, 30, 0, 2 * Math.PI);
  context.fill();
  ["#84628c", "#41607a", "#1f4038"].forEach((colour, ridge) => {
    context.beginPath();
    context.moveTo(-9, HEIGHT + 9);
    for (let x = -9; x < WIDTH + 9; x += 2) {
      context.lineTo(x, 105 + 38 * ridge + 20 * Math.sin(x / 47 + 2 * ridge) + 5 * Math.sin(x / 7 + ridge));
    }
    context.lineTo(WIDTH + 9, HEIGHT + 9);
    context.fillStyle = colour;
    context.fill();
  });
}

async function timed(name, kernel, args) {
  const start = performance.now();
  const [result] = await kernel.run(args);
  latest[name] = {args, result};
  return [result.data, `${(performance.now() - start).toFixed(1)} ms, with transfers`];
}

async function filter(sharpen) {
  const {data} = element("picture").getContext("2d").getImageData(0, 0, WIDTH, HEIGHT);
  const args = {picture: {data, shape: [HEIGHT, WIDTH, 4]}, amount: element("amount").valueAsNumber};
  const [pixels, time] = await timed("sharpen", sharpen, args);
  show("filtered", pixels, WIDTH, HEIGHT);
  element("filter-time").textContent = `${WIDTH} × ${HEIGHT} pixels in ${time}`;
}

async function denoise(attention) {
  const [width, height] = [WIDTH / SHRINK, HEIGHT / SHRINK], count = width * height;
  const {data} = pixelsOf(width, height, (context) => context.drawImage(element("picture"), 0, 0, width, height));
  let seed = 1;
  const noise = () => ((seed = (seed * 16807) % 2147483647) / 2147483647 - 0.5) * 50;
  const v = Float32Array.from(data, (value, n) => (n % 4 === 3 ? 255 : value + noise()));
  const q = new Float32Array(8 * count), k = new Float32Array(8 * count);
  for (let n = 0; n < count; n++) {
    const place = [((n % width) - width / 2) / 2, (Math.floor(n / width) - height / 2) / 2];
    const features = [...place, ...v.subarray(4 * n, 4 * n + 3).map((value) => (value - 128) / 32)];
    // q · k is then minus half the squared distance between two pixels' features, plus a constant of the query's.
    q.set([...features, 1], 8 * n);
    k.set([...features, -(Math.hypot(...features) ** 2) / 2], 8 * n);
  }
  const tensor = (data) => ({data, shape: [1, 1, count, data.length / count]});
  const [pixels, time] = await timed("attention", attention, {q: tensor(q), k: tensor(k), v: tensor(v)});
  show("noisy", v, width, height);
  show("denoised", pixels, width, height);
  element("attention-time").textContent = `${count} × ${count} scores in ${time}`;
}

async function start() {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw new Error("This browser offers no WebGPU adapter. The page must come from localhost or HTTPS.");
  const device = await adapter.requestDevice();
  const [sharpen, attention] = await Promise.all([loadSharpen(device), loadAttention(device)]);

  async function use(draw) {
    show("picture", pixelsOf(WIDTH, HEIGHT, draw).data, WIDTH, HEIGHT);
    await filter(sharpen);
    await denoise(attention);
    report(`Running on ${adapter.info.vendor} ${adapter.info.architecture}, through WebGPU`);
  }

  element("amount").oninput = () => filter(sharpen).catch(fail);
  element("file").onchange = async ({target: {files: [file]}}) => {
    if (!file) return;
    try {
      const image = await createImageBitmap(file), scale = Math.max(WIDTH / image.width, HEIGHT / image.height);
      const [width, height] = [scale * image.width, scale * image.height];
      await use((context) => context.drawImage(image, (WIDTH - width) / 2, (HEIGHT - height) / 2, width, height));
    } catch (error) {
      fail(error);
    }
  };
  await use(drawLandscape);
}

const report = (textContent, className = "") => Object.assign(element("status"), {textContent, className});
const fail = (error) => report(error.message, "failed");

await start().catch(fail);
