// The messages, read straight from the .proto files. Only the fields used here are typed.
import { createHash } from "node:crypto";
import { fileURLToPath } from "node:url";
import protobuf from "protobufjs";

export interface Envelope {
  payload: Buffer;
  payloadType: string;
  signatures: { sig: Buffer; keyid: string }[];
}
export interface Pointer { release: string; record: string; version: number }
export interface Frame {
  size: number;
  codedSize: number;
  sha256: Buffer;
  coding: string;
  reference: { offset: number; size: number }[];
  repeats: { start: number; size: number; origin: number }[];
}
export interface Recipe { source: Pointer | null; embedding: string; frames: Frame[] }

export interface Messages {
  Invite: {
    address: string;
    caCertificate: Buffer;
    serverName: string;
    fleet: string;
    root: Buffer;
    keyringVersion: number;
    token: string;
  };
  Envelope: Envelope;
  Keyring: { fleet: string; version: number; root: Buffer; publishers: { key: Buffer; names: string[] }[] };
  Head: {
    fleet: string;
    name: string;
    sequence: number;
    stable: Pointer | null;
    canary: Pointer | null;
    canaryShare: number;
    expiresAt: number;
    fallback: Pointer | null;
    action: string;
    reason: string;
    labels: Record<string, string>;
    canaryLabels: Record<string, string>;
    withdrawn: { first: number; last: number }[];
    deletedAt: number;
    canaryOfRequests: boolean;
  };
  Record: { format: number; manifest: Buffer; modelSignature: Buffer; recipes: Recipe[] };
  Manifest: { format: number; files: { name: string; size: number; sha256: string; blake3: string }[] };
  State: { keyrings: Envelope[]; heads: { name: string; head: Envelope }[] };
  GetRecordResponse: { record: Buffer; whole: Record<string, number> };
  Chunk: { data: Buffer };
}

const folder = fileURLToPath(new URL("../../../proto/", import.meta.url));
const root = new protobuf.Root();
root.resolvePath = (_origin, target) => folder + target;
root.loadSync("epaup_proto/v1/transmitter.proto");

export function parse<T extends keyof Messages>(name: T, bytes: Uint8Array): Messages[T] {
  const type = root.lookupType(name);
  const options = { defaults: true, longs: Number, enums: String };
  return type.toObject(type.decode(bytes), options) as Messages[T];
}

export function serialise(name: string, message: object): Buffer {
  return Buffer.from(root.lookupType(name).encode(message).finish());
}

export function digest(bytes: Uint8Array): string {
  return createHash("sha256").update(bytes).digest("hex");
}

export function check(condition: unknown, otherwise: string): asserts condition {
  if (!condition) throw new Error(otherwise);
}
