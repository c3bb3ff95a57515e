// The frame codings of docs/format.md, written for clarity rather than speed.
import { decompress } from "fzstd";
import { DTYPES, exponentOf, readFloat, roundToEven, widthOf, writeFloat } from "./floats.js";
import { check } from "./messages.js";

export type Matrix = number[][];

const range = (count: number) => Array.from({ length: count }, (_, index) => index);
const sum = (numbers: number[]) => numbers.reduce((a, b) => a + b, 0);
const [ROW, BLOCK] = [2048, 65536];
const [RELATIVE, MOVED] = [1, 2];
const unzigzag = (z: number) => (z >>> 1) ^ -(z & 1);

// Puts `values`, in order, where the flags are set, and zero elsewhere.
function scatter(flags: number[], values: ArrayLike<number>): number[] {
  let next = 0;
  return flags.map((flag) => (flag ? values[next++] : 0));
}

function unpackBits(bytes: ArrayLike<number>, count: number): number[] {
  return range(count).map((index) => (bytes[index >> 3] >> (7 - (index & 7))) & 1);
}

class Streams {
  private offset = 0;
  constructor(private readonly payload: Buffer) {}

  take(size: number): Buffer {
    const header = this.payload.readUInt32LE(this.offset);
    const start = this.offset + 4;
    this.offset = start + (header >>> 1);
    const stored = this.payload.subarray(start, this.offset);
    const bytes = header & 1 ? Buffer.from(decompress(stored)) : stored;
    check(bytes.length === size, "a stream has the wrong size");
    return bytes;
  }

  finish(): void {
    check(this.offset === this.payload.length, "a frame does not end with its last stream");
  }

  exponents(count: number): ArrayLike<number> {
    const [paired, lowest] = this.take(2);
    if (paired === 0 || count % 2 === 1) return this.take(count);
    return this.codes(count, 4, lowest);
  }

  folded(count: number, bits: number): number[] {
    if (bits === 8) return [...this.take(count)];
    const pairs = this.folded(Math.ceil(count / 2), 2 * bits);
    return [...pairs.map((pair) => pair % 2 ** bits), ...pairs.map((pair) => pair >> bits)].slice(0, count);
  }

  codes(count: number, bits: number, lowest: number): number[] {
    const codes = this.folded(count, bits);
    const escaped = codes.map((code) => Number(code === 2 ** bits - 1));
    const others = scatter(escaped, this.take(sum(escaped)));
    return codes.map((code, index) => (escaped[index] ? others[index] : (lowest + code) % 256));
  }

  rows(count: number): number[] {
    const kinds = this.take(Math.ceil(count / ROW));
    check(kinds.every((kind) => kind <= 3), "unknown width of codes");
    const rows: number[][] = [];
    for (const kind of range(4)) {
      const members = range(kinds.length).filter((row) => kinds[row] === kind);
      if (members.length === 0) continue;
      const [size, bits] = [members.length * ROW, 2 ** kind];
      const bytes = bits === 8 ? [...this.take(size)] : this.codes(size, bits, 128 - 2 ** (bits - 1));
      members.forEach((row, place) => (rows[row] = bytes.slice(place * ROW, (place + 1) * ROW)));
    }
    return rows.flat().slice(0, count);
  }

  // What to add to each word of the reference.
  differences(reference: number[], width: number): number[] {
    const [[kind], count] = [this.take(1), reference.length];
    check(kind <= 3, "unknown kind of differences");
    if (kind === 3) return this.byExponent(reference, width);
    if (kind < 2) {
      const changed = kind === 1 ? unpackBits(this.take(Math.ceil(count / 8)), count) : range(count).fill(1);
      return scatter(changed, this.planes(sum(changed), width)).map(unzigzag);
    }
    let centred = this.rows(count);
    if (width > 1) {
      const isFar = centred.map((byte) => Number(byte === 255));
      const far = scatter(isFar, this.planes(sum(isFar), 2));
      centred = centred.map((byte, index) => (isFar[index] ? far[index] : byte));
    }
    if (width < 4) return centred.map((value) => value - 127);
    return this.planes(count, 3, centred).map((value) => value - 0x7f8080);
  }

  byExponent(reference: number[], width: number): number[] {
    const keys = reference.map((word) => (word >>> Math.max(0, 8 * width - 9)) & 255);
    const block = (index: number) => Math.floor(index / BLOCK);
    const order = range(keys.length).sort((a, b) => block(a) - block(b) || keys[a] - keys[b] || a - b);
    const table = this.take(3 * (this.take(1)[0] + 1));
    const differences = keys.map(() => 0);
    let first = 0;
    for (let at = 0; at < table.length; at += 3) {
      const [last, low, bits] = table.subarray(at);
      check(last >= first && [0, 2, 4, 8].includes(bits) && low < (bits ? width : 1), "a run is malformed");
      const members = order.filter((index) => first <= keys[index] && keys[index] <= last);
      const run = bits ? this.denseRun(members.length, width, low, bits) : this.sparseRun(members.length, width);
      members.forEach((index, place) => (differences[index] = run[place]));
      first = last + 1;
    }
    check(first === 256, "the runs do not cover every key");
    return differences;
  }

  denseRun(count: number, width: number, low: number, bits: number): number[] {
    const middle = (bytes: number) => sum(range(bytes).map((byte) => 128 * 256 ** byte));
    let tops = this.folded(count, bits);
    if (bits < 8 * (width - low)) {
      const isEscaped = tops.map((code) => Number(code === 2 ** bits - 1));
      const escaped = scatter(isEscaped, this.planes(sum(isEscaped), width - low));
      tops = tops.map((code, index) => (isEscaped[index] ? escaped[index] - middle(width - low) : code));
    }
    const bias = (2 ** (bits - 1) - 1) * 256 ** low + middle(low);
    return this.planes(count, 1 + low, tops).map((value) => value - bias);
  }

  places(count: number): number[] {
    const size = this.take(4).readUInt32LE();
    const places: number[] = [];
    let passed = 0;
    for (const gap of this.take(size)) {
      passed += gap;
      if (gap < 255) places.push(passed++);
    }
    check(size <= count && places.every((place) => place < count), "a change lies past its run");
    return places;
  }

  sparseRun(count: number, width: number): number[] {
    const places = this.places(count);
    const isNegative = unpackBits(this.take(Math.ceil(places.length / 8)), places.length);
    const run = range(count).fill(0);
    this.planes(places.length, width).forEach((less, at) => (run[places[at]] = isNegative[at] ? -less - 1 : less + 1));
    return run;
  }

  planes(count: number, width: number, top: ArrayLike<number> = this.take(count)): number[] {
    const planes = [top, ...range(width - 1).map(() => this.take(count))];
    return range(count).map((index) => planes.reduce((word, plane) => word * 256 + plane[index], 0));
  }

  flags(count: number): number[] {
    const size = Math.ceil(count / 8);
    if (this.take(1)[0] === 0 || size < 64) return unpackBits(this.take(size), count);
    const used = this.flags(size);
    return unpackBits(scatter(used, this.take(sum(used))), count);
  }

  packed(count: number): number[] {
    if (count === 0) return [];
    // Adds packed numbers to those of `numbers` that have reached their cap.
    const beyond = (numbers: number[], cap: number) => {
      const capped = numbers.map((number) => Number(number === cap));
      return scatter(capped, this.packed(sum(capped))).map((rest, index) => numbers[index] + rest);
    };
    const mode = this.take(1)[0];
    if (mode === 0) return beyond(this.flags(count), 1);
    if (mode === 1) return beyond(this.folded(count, 4), 15);
    check(mode <= 3, "unknown packing");
    const low = [...this.take(count)];
    return mode === 2 ? low : this.packed(count).map((high, index) => high * 256 + low[index]);
  }
}

function decodePlanes(payload: Buffer, size: number, width: number, reference?: Buffer): Buffer {
  if (reference && payload.length === 0) return reference;
  const streams = new Streams(payload);
  const [count, modulus] = [size / width, 256 ** width];
  let words: number[];
  if (reference) {
    const before = range(count).map((index) => reference.readUIntLE(index * width, width));
    words = streams.differences(before, width).map((change, index) => (before[index] + change + modulus) % modulus);
  } else {
    words = streams.planes(count, width, width > 1 ? streams.exponents(count) : undefined);
    if (width > 1) words = words.map((word) => (word >>> 1) + (word & 1) * (modulus / 2));
  }
  streams.finish();
  const bytes = Buffer.alloc(size);
  words.forEach((word, index) => bytes.writeUIntLE(word, index * width, width));
  return bytes;
}

type Component = { dtype: string; offsets: number[] };

function applyMoves(streams: Streams, components: Component[], exponents: Buffer, classes: Buffer, bytes: Buffer) {
  const moved = range(256).slice(1).flatMap((current) => {
    const values = components.flatMap(({ dtype, offsets }, index) =>
      classes[index] === current ? offsets.map((offset) => ({ dtype, offset, step: 2 ** exponents.readInt8(index) })) : [],
    );
    return values.length ? streams.places(values.length).map((place) => values[place]) : [];
  });
  if (classes.some(Boolean)) {
    const isNegative = unpackBits(streams.take(Math.ceil(moved.length / 8)), moved.length);
    streams.packed(moved.length).forEach((less, index) => {
      const { dtype, offset, step } = moved[index];
      const move = (isNegative[index] ? -step : step) * (less + 1);
      writeFloat(bytes, offset, dtype, Math.fround(readFloat(bytes, offset, dtype) + move));
    });
  }
  streams.finish();
  return bytes;
}

function decodeGrid(payload: Buffer, size: number, reference?: Buffer): Buffer {
  const streams = new Streams(payload);
  const count = streams.take(4).readUInt32LE();
  const table = streams.take(count * 20);
  let end = 0;
  const components = range(count).flatMap((tensor) => {
    const [type, axis, form, rows, columns] = range(5).map((at) => table.readUInt32LE(tensor * 20 + at * 4));
    const [dtype, start] = [DTYPES[type], end];
    const width = widthOf(dtype);
    end += rows * columns * width;
    const [number, length, across, along] = axis ? [columns, rows, 1, columns] : [rows, columns, columns, 1];
    return range(number).map((component) => ({
      dtype,
      form,
      offsets: range(length).map((index) => start + (component * across + index * along) * width),
    }));
  });
  check(end === size, "a grid frame has the wrong size");
  const exponents = streams.take(components.length);
  const classes = streams.take(components.length);
  if (components.some(({ form }) => form >= MOVED)) {
    check(components.every(({ form, dtype }) => form === MOVED && dtype === components[0].dtype), "mixed moves");
    return applyMoves(streams, components, exponents, classes, Buffer.from(reference!));
  }
  const bytes = Buffer.alloc(size);
  for (const current of range(256)) {
    const members = range(components.length).filter((index) => classes[index] === current);
    const length = sum(members.map((index) => components[index].offsets.length));
    const zigzagged = current ? streams.packed(length) : range(length).fill(0);
    let next = 0;
    for (const index of members) {
      const { dtype, form, offsets } = components[index];
      const step = 2 ** exponents.readInt8(index);
      for (const offset of offsets) {
        const before = form === RELATIVE ? readFloat(reference!, offset, dtype) / step || 0 : 0;
        const code = roundToEven(Math.max(-32767, Math.min(32767, before))) + unzigzag(zigzagged[next++]);
        writeFloat(bytes, offset, dtype, ((code << 16) >> 16) * step);
      }
    }
  }
  streams.finish();
  return bytes;
}

export const transpose = (matrix: Matrix): Matrix => matrix[0].map((_, at) => matrix.map((row) => row[at]));
export const dot = (left: number[], right: number[]) => sum(left.map((value, index) => value * right[index]));

export function readMatrix(bytes: Buffer, start: number, rows: number, columns: number, dtype = "F32"): Matrix {
  const at = (row: number, column: number) => start + (row * columns + column) * widthOf(dtype);
  return range(rows).map((row) => range(columns).map((column) => readFloat(bytes, at(row, column), dtype)));
}

// Every partial sum is an integer below 2^53, so a double holds it exactly.
function exactProduct(left: Matrix, right: Matrix): Matrix {
  const bits = Math.min(24, Math.floor((53 - Math.ceil(Math.log2(right.length))) / 2));
  const toIntegers = (values: number[]) => {
    const scale = 2 ** (bits - Math.max(-100, exponentOf(Math.max(...values.map(Math.abs)))));
    return { scale, integers: values.map((value) => roundToEven(value * scale)) };
  };
  const columns = transpose(right).map(toIntegers);
  return left
    .map(toIntegers)
    .map((row) => columns.map(({ scale, integers }) => Math.fround(dot(row.integers, integers) / row.scale / scale)));
}

function decodeExpand(payload: Buffer, embedding: Matrix): Buffer {
  const [d, r, c] = range(3).map((index) => payload.readUInt32LE(index * 4));
  const coefficients = readMatrix(payload, 12, d, r);
  const rotation = readMatrix(payload, 12 + d * r * 4, r, c);
  return Buffer.from(new Float32Array(exactProduct(exactProduct(embedding, coefficients), rotation).flat()).buffer);
}

export function decodeFrame(coding: string, payload: Buffer, size: number, reference?: Buffer, embedding?: Matrix) {
  if (coding === "CODING_GRID") return decodeGrid(payload, size, reference);
  if (coding === "CODING_EXPAND" && embedding) return decodeExpand(payload, embedding);
  const planes = /^CODING_PLANES_(\d+)$/.exec(coding);
  check(planes, `cannot decode ${coding}`);
  return decodePlanes(payload, size, Number(planes[1]) / 8, reference);
}
