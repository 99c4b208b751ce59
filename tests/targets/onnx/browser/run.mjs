// Runs a graph in Chromium through ONNX Runtime Web's WebGPU provider, on a software adapter.
// Usage: node run.mjs JOB.json. It writes the logits and the runtime's log to the job's `result` file.
import { readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { basename, extname, join } from "node:path";

const job = JSON.parse(await readFile(process.argv[2], "utf8"));
const { chromium } = createRequire(join(job.packages, "package.json"))("playwright-core");
const folders = { ort: join(job.packages, "node_modules/onnxruntime-web/dist"), model: job.folder };
const types = { ".mjs": "text/javascript", ".wasm": "application/wasm" };

const server = createServer(async (request, response) => {
  const folder = folders[request.url.split("/")[1]];
  if (!folder) return response.writeHead(200, { "content-type": "text/html" }).end("<!doctype html>");
  const data = await readFile(join(folder, basename(request.url))).catch(() => null);
  const type = types[extname(request.url)] ?? "application/octet-stream";
  response.writeHead(data ? 200 : 404, { "content-type": type }).end(data);
});
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));

async function inThePage(pieces) {
  const ort = await import("/ort/ort.webgpu.min.mjs");
  ort.env.logLevel = "verbose";
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create("/model/model.onnx", {
    executionProviders: ["webgpu"],
    externalData: [{ path: "model.onnx.data", data: "/model/model.onnx.data" }],
    logSeverityLevel: 0,
  });
  const cache = {};
  for (const { name, shape } of session.inputMetadata.filter(({ name }) => name.startsWith("past_"))) {
    const dims = shape.map((size) => (typeof size === "number" ? size : 0));
    cache[name] = new ort.Tensor("float32", new Float32Array(dims.reduce((a, b) => a * b)), dims);
  }
  const logits = [];
  let total = 0;
  for (const ids of pieces) {
    total += ids.length;
    const known = {
      ...cache,
      tokens: new ort.Tensor("int64", BigInt64Array.from(ids, BigInt), [1, ids.length]),
      seqlens_k: new ort.Tensor("int32", [total - 1], [1]),
      total_sequence_length: new ort.Tensor("int32", [total], []),
    };
    const results = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, known[name]])));
    for (const name of Object.keys(cache)) cache[name] = results[name.replace("past_", "present_")];
    logits.push(Array.from(results.logits.data));
  }
  return logits.flat();
}

const browser = await chromium.launch({
  executablePath: job.chromium,
  args: [
    "--no-sandbox", // It cannot start under root, as in a container.
    // Optimizing all of the runtime's WebAssembly would take far longer than these few steps.
    "--js-flags=--liftoff-only",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--enable-unsafe-swiftshader",
  ],
});
try {
  const page = await browser.newPage();
  const log = [];
  page.on("console", (message) => log.push(message.text()));
  await page.goto(`http://127.0.0.1:${server.address().port}/`);
  const logits = await page.evaluate(inThePage, job.pieces);
  await writeFile(job.result, JSON.stringify({ logits, log: log.join("\n") }));
} finally {
  await browser.close();
  server.close();
}
