// The three float types of a safetensors file, to and from numbers.
export const DTYPES = ["F32", "BF16", "F16"];
export const widthOf = (dtype: string) => (dtype === "F32" ? 4 : 2);

export function roundToEven(value: number): number {
  const up = Math.round(value);
  return up - value === 0.5 && up % 2 !== 0 ? up - 1 : up;
}

// frexp's exponent: the e for which 2^(e-1) <= magnitude < 2^e.
export function exponentOf(magnitude: number): number {
  if (magnitude === 0) return 0;
  const bytes = Buffer.alloc(8);
  bytes.writeDoubleBE(magnitude);
  return (bytes.readUInt16BE() >> 4) - 1022;
}

const layout = (dtype: string) => (dtype === "BF16" ? { fraction: 7, bias: 127 } : { fraction: 10, bias: 15 });

export function readFloat(bytes: Buffer, offset: number, dtype: string): number {
  if (dtype === "F32") return bytes.readFloatLE(offset);
  const { fraction, bias } = layout(dtype);
  const word = bytes.readUInt16LE(offset);
  const [exponent, digits] = [(word & 0x7fff) >> fraction, word % 2 ** fraction];
  const sign = word & 0x8000 ? -1 : 1;
  if (exponent === 2 * bias + 1) return digits ? NaN : sign * Infinity;
  return sign * (exponent ? digits + 2 ** fraction : digits) * 2 ** (Math.max(exponent, 1) - bias - fraction);
}

export function writeFloat(bytes: Buffer, offset: number, dtype: string, value: number): void {
  if (dtype === "F32") return void bytes.writeFloatLE(value, offset);
  const { fraction, bias } = layout(dtype);
  const magnitude = Math.abs(value);
  const exponent = magnitude ? Math.max(exponentOf(magnitude) - 1 + bias, 1) : 1;
  const digits = roundToEven(magnitude * 2 ** (bias + fraction - exponent));
  const word = Math.min(((exponent - 1) << fraction) + digits, (2 * bias + 1) << fraction);
  bytes.writeUInt16LE(value < 0 ? word | 0x8000 : word, offset);
}
