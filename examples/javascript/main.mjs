// node main.mjs FILE.onnx MANIFEST.json PHOTO prints the detections, one a line.
import { readFile } from "node:fs/promises";
import { InferenceSession } from "onnxruntime-web";
import sharp from "sharp";
import { detect } from "./detect.mjs";

const [file, manifestFile, photoFile] = process.argv.slice(2);
const session = await InferenceSession.create(await readFile(file));
const manifest = JSON.parse(await readFile(manifestFile, "utf8"));
const upright = sharp(photoFile).autoOrient().flatten({ background: "white" }).toColourspace("srgb");
const { data, info } = await upright.ensureAlpha().raw().toBuffer({ resolveWithObject: true });

for (const found of await detect(session, manifest, { data, width: info.width, height: info.height })) {
  console.log(JSON.stringify(found));
}
