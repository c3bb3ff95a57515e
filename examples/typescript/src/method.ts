// Checks that a release's U·Vᵀ is the update that E and P define.
import { dot, readMatrix, transpose, type Matrix } from "./frames.js";
import { check } from "./messages.js";
import type { Files } from "./release.js";

export interface Method {
  E: Matrix;
  H: Matrix;
  tolerance: number;
  modules: { module: string; form: "vocab" | "attention"; P: Matrix }[];
}

const times = (...matrices: Matrix[]) =>
  matrices.reduce((left, right) => {
    const columns = transpose(right);
    return left.map((row) => columns.map((column) => dot(row, column)));
  });

function readTensor(file: Buffer, name: string): Matrix {
  const start = 8 + Number(file.readBigUInt64LE());
  const entry = JSON.parse(file.toString("utf8", 8, start))[name];
  check(entry, `the release has no ${name}`);
  return readMatrix(file, start + entry.data_offsets[0], entry.shape[0], entry.shape[1], entry.dtype);
}

// Gives each module's relative Frobenius error.
export function checkMethod(files: Files, { E, H, tolerance, modules }: Method): Record<string, number> {
  const { lora_alpha, r } = JSON.parse(files.get("adapter_config.json")!.toString());
  const errors = modules.map(({ module, form, P }) => {
    const [U, Vt] = ["B", "A"].map((factor) =>
      readTensor(files.get("adapter_model.safetensors")!, `base_model.model.${module}.lora_${factor}.weight`),
    );
    const wanted = (form === "vocab" ? times(E, P, transpose(E), H) : times(transpose(E), P, E)).flat();
    const misses = times(U, Vt).flat().map((value, index) => (value * lora_alpha) / r - wanted[index]);
    const error = Math.sqrt(dot(misses, misses) / dot(wanted, wanted));
    check(error <= tolerance, `U·Vᵀ of ${module} is off by ${error}`);
    return [module, error];
  });
  return Object.fromEntries(errors);
}
