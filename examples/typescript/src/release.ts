// From a pointer to verified files: steps 4 to 7 of docs/format.md.
import { blake3 } from "@noble/hashes/blake3";
import { decodeFrame, type Matrix } from "./frames.js";
import { check, digest, parse, type Frame, type Messages, type Pointer, type Recipe } from "./messages.js";

const FORMAT = 3;

export type Files = Map<string, Buffer>;

// Where bytes come from. Nothing that it returns is trusted.
export interface Origin {
  record(digest: string): Promise<Buffer>;
  blob(name: string): Promise<Buffer>;
  hasCopy?(pointer: Pointer): Promise<boolean>;
}

export async function openRecord(origin: Origin, pointer: Pointer): Promise<Messages["Record"]> {
  const bytes = await origin.record(pointer.record);
  check(digest(bytes) === pointer.record, "the record differs from its digest");
  const record = parse("Record", bytes);
  check(digest(record.manifest) === pointer.release, "the manifest differs from its digest");
  check(Math.max(record.format, parse("Manifest", record.manifest).format) <= FORMAT, "the format is newer");
  return record;
}

// Fills the end of `file`, whose earlier bytes are complete.
function writeFrame(frame: Frame, payload: Buffer, before: Buffer | undefined, E: Matrix | undefined, file: Buffer) {
  const place = file.subarray(-frame.size);
  const starts = [0, ...frame.repeats.map(({ start, size }) => start + size)];
  const ends = [...frame.repeats.map(({ start }) => start), frame.size];
  check(starts.every((start, index) => start <= ends[index]), "a frame's repeats overlap, or lie outside it");
  const kept = (bytes: Buffer) => starts.map((start, index) => bytes.subarray(start, ends[index]));
  const size = kept(place).reduce((total, part) => total + part.length, 0);
  let rest = size ? decodeFrame(frame.coding, payload, size, before && Buffer.concat(kept(before)), E) : payload;
  for (const part of kept(place)) rest = rest.subarray(rest.copy(part));
  for (const { start, size, origin } of frame.repeats) {
    check(origin + size <= file.length - frame.size + start, "a frame repeats bytes that its file has not had");
    file.copy(place, start, origin, origin + size);
  }
}

function checkFile(file: Messages["Manifest"]["files"][0], bytes: Buffer): void {
  check(file.name.split("/").every((part) => /^[^.\\][^\\]*$/.test(part)), `unsafe name ${file.name}`);
  const isSigned = file.blake3 ? Buffer.from(blake3(bytes)).toString("hex") === file.blake3 : digest(bytes) === file.sha256;
  check(isSigned, `${file.name} differs from its digest`);
}

function unpackBlock(take: (size: number) => Buffer, block: Buffer): void {
  const [width, exceptions] = [take(1)[0], take(4).readUInt32LE()];
  if (!width) return void take(block.length).copy(block);
  const words = block.length / width;
  const [table, codes] = [take(16), take(words / 2)];
  for (let plane = 0; plane < width - 1; plane++) take(words).forEach((byte, word) => (block[word * width + plane] = byte));
  for (let word = 0; word < words; word++) block[(word + 1) * width - 1] = table[(codes[word >> 1] >> (4 * (word & 1))) & 15];
  const positions = take(4 * exceptions);
  take(exceptions).forEach((byte, index) => (block[(positions.readUInt32LE(4 * index) + 1) * width - 1] = byte));
}

export function unpackCopy(record: Messages["Record"], blob: Buffer): Files {
  let offset = 0;
  const take = (size: number) => blob.subarray(offset, (offset += size));
  const files: Files = new Map();
  for (const file of parse("Manifest", record.manifest).files) {
    const bytes = Buffer.alloc(file.size);
    for (let start = 0; start < file.size; start += 1 << 20) unpackBlock(take, bytes.subarray(start, start + (1 << 20)));
    checkFile(file, bytes);
    files.set(file.name, bytes);
  }
  return files.set("model.sig", record.modelSignature);
}

export async function follow(origin: Origin, record: Messages["Record"], recipe: Recipe, embedding?: Matrix) {
  const source = recipe.source ? await fetchRelease(origin, recipe.source) : undefined;
  const blob = await origin.blob(digest(Buffer.concat(recipe.frames.map((frame) => frame.sha256))));
  const frames = [...recipe.frames];
  const files: Files = new Map();
  let offset = 0;
  const manifest = parse("Manifest", record.manifest);
  for (const file of manifest.files) {
    const bytes = Buffer.alloc(file.size);
    for (let filled = 0; filled < file.size; ) {
      const frame = frames.shift();
      check(frame?.size && filled + frame.size <= file.size, "the frames do not fill the files");
      const payload = blob.subarray(offset, (offset += frame.codedSize));
      check(digest(payload) === frame.sha256.toString("hex"), "a frame differs from its digest");
      const spans = frame.reference.map((at) => source!.get(file.name)!.subarray(at.offset, at.offset + at.size));
      writeFrame(frame, payload, spans[0] && Buffer.concat(spans), embedding, bytes.subarray(0, (filled += frame.size)));
    }
    checkFile(file, bytes);
    files.set(file.name, bytes);
  }
  return files.set("model.sig", record.modelSignature);
}

// The route from nothing: the release's whole copy or `full`, or else a delta from a release got in the same way.
export async function fetchRelease(origin: Origin, pointer: Pointer): Promise<Files> {
  const record = await openRecord(origin, pointer);
  if (await origin.hasCopy?.(pointer)) return unpackCopy(record, await origin.blob(pointer.release));
  const usable = record.recipes.filter((recipe) => !recipe.embedding);
  check(usable.length, "the release has no route from nothing");
  return follow(origin, record, usable.find((recipe) => !recipe.source) ?? usable[0]);
}
