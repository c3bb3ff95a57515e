// From an invite to a pointer: steps 2 to 4 of docs/format.md.
import { createPublicKey, verify } from "node:crypto";
import { check, digest, parse, type Envelope, type Messages, type Pointer } from "./messages.js";

type Anchor = Pick<Messages["Invite"], "fleet" | "root" | "keyringVersion">;
type Keyring = Messages["Keyring"];
type Head = Messages["Head"];

function signedBy(envelope: Envelope, kind: string, key: Buffer): boolean {
  const { payload, payloadType, signatures } = envelope;
  if (payloadType !== `application/vnd.epaup.${kind}.v1+protobuf`) return false;
  const prefix = `DSSEv1 ${payloadType.length} ${payloadType} ${payload.length} `;
  const signed = Buffer.concat([Buffer.from(prefix), payload]);
  const publicKey = createPublicKey({ key, format: "der", type: "spki" });
  return signatures.some(({ sig, keyid }) => keyid === digest(key) && verify("sha256", signed, publicKey, sig));
}

export function verifyKeyrings(anchor: Anchor, envelopes: Envelope[]): Keyring {
  let trusted: Keyring | undefined;
  for (const envelope of envelopes) {
    const keyring = parse("Keyring", envelope.payload);
    if (keyring.version < (trusted?.version ?? anchor.keyringVersion)) continue;
    check(keyring.fleet === anchor.fleet, "the keyring is another fleet's");
    for (const root of [(trusted ?? anchor).root, keyring.root]) {
      check(signedBy(envelope, "keyring", root), "the root did not sign the keyring");
    }
    trusted = keyring;
  }
  check(trusted, "every keyring is older than the invite");
  return trusted;
}

const isText = (text: string) => Buffer.byteLength(text) <= 1024 && !/[\x00-\x1f\x7f]/.test(text);

function areLabels(labels: Record<string, string>): boolean {
  const entries = Object.entries(labels);
  return entries.length <= 32 && entries.every(([key, value]) => /^[a-z0-9][\w./-]{0,62}$/i.test(key) && isText(value));
}

// A lasting receiver also stores each head, and refuses a lower one. This client keeps nothing.
export function verifyHead(keyring: Keyring, name: string, envelope: Envelope, now: number): Head {
  const publisher = keyring.publishers.find(({ key }) => digest(key) === envelope.signatures[0]?.keyid);
  check(publisher, "the head's key is not in the keyring");
  const covers = (pattern: string) =>
    pattern.endsWith("*") ? name.startsWith(pattern.slice(0, -1)) : name === pattern;
  check(publisher.names.some(covers), `the head's key may not sign ${name}`);
  check(signedBy(envelope, "head", publisher.key), "the head's signature does not hold");
  const head = parse("Head", envelope.payload);
  check(head.fleet === keyring.fleet && head.name === name, "the head is for another fleet or name");
  check(head.sequence >= 1 && head.sequence <= 2 ** 53, "the head's sequence is out of range");
  check(!head.canary || (head.stable && head.canaryShare > 0 && head.canaryShare <= 1), "the canary is malformed");
  check(!head.fallback || head.stable, "a retired name has a fallback");
  check(head.action !== "ACTION_DELETE" || !head.stable, "a deleted name has a release");
  check(head.withdrawn.length <= 1024, "the head withdraws too many ranges");
  for (const pointer of [head.stable, head.canary, head.fallback]) {
    check(!pointer || !withdraws(head, pointer.version), "the head withdraws a version that it names");
  }
  check(isText(head.reason) && [head.labels, head.canaryLabels].every(areLabels), "the head's labels are malformed");
  check(head.expiresAt === 0 || now < head.expiresAt, "the head has expired");
  return head;
}

// Whether a version's weights must be erased.
export function erases(head: Head, version: number): boolean {
  return head.action === "ACTION_DELETE" || version < head.deletedAt;
}

// Whether a version may no longer be served, however it is asked for.
export function withdraws(head: Head, version: number): boolean {
  return erases(head, version) || head.withdrawn.some(({ first, last }) => first <= version && version <= last);
}

// What a receiver runs. Under a canary of requests, it gives a request `drawn(head, session)`.
export function assigned(head: Head, receiver: string): Pointer | null {
  return head.canaryOfRequests ? head.stable : drawn(head, receiver);
}

export function drawn(head: Head, who: string): Pointer | null {
  if (!head.canary) return head.stable;
  const lot = digest(Buffer.from(`${head.name} ${head.canary.release} ${who}`));
  return BigInt(`0x${lot.slice(0, 16)}`) < head.canaryShare * 2 ** 64 ? head.canary : head.stable;
}
