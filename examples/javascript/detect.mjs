// From pixels to detections, with a file that was exported with --any-photo. It runs in a browser and in Node.
import { Tensor } from "onnxruntime-web";

/** `photo` has `width`, `height`, and RGBA bytes as `data`, like a canvas's ImageData. */
export async function detect(session, manifest, photo) {
  if (!manifest.image?.any_photo) throw new Error("Export this file with --any-photo.");
  const [mostHeight, mostWidth] = manifest.image.any_photo;
  if (photo.height > mostHeight || photo.width > mostWidth) {
    throw new Error(`This file takes photos up to ${mostWidth} wide and ${mostHeight} high. Shrink this one.`);
  }

  // The photo lies in the top left corner of the input, and two more inputs hold its size.
  const padded = new Uint8Array(mostHeight * mostWidth * 3);
  for (let y = 0; y < photo.height; y++) {
    for (let x = 0; x < photo.width; x++) {
      const from = 4 * (y * photo.width + x);
      padded.set(photo.data.subarray(from, from + 3), 3 * (y * mostWidth + x));
    }
  }
  const [{ name, counts: [height, width] }] = manifest.inputs;
  const outputs = await session.run({
    [name]: new Tensor("uint8", padded, manifest.tensors[name].shape),
    [height]: new Tensor("int64", [BigInt(photo.height)], [1]),
    [width]: new Tensor("int64", [BigInt(photo.width)], [1]),
  });

  if (!outputs[manifest.exact].data[0]) {
    const exceeded = manifest.limits.filter((limit, at) => outputs[manifest.needed].data[at] > limit.capacity);
    throw new Error(`The result is not exact. Exceeded: ${exceeded.map((limit) => limit.site).join(", ")}`);
  }

  // Only the first `count` rows are real.
  const count = outputs[manifest.outputs.find((output) => output.name === "boxes").counts[0]].data[0];
  return Array.from({ length: Number(count) }, (_, row) => {
    const label = Number(outputs.labels.data[row]);
    const box = [...outputs.boxes.data.subarray(4 * row, 4 * row + 4)];
    return { label: manifest.classes?.[label] ?? label, score: outputs.scores.data[row], box };
  });
}
