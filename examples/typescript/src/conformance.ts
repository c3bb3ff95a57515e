// node dist/conformance.js FOLDER runs the conformance vectors.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { decodeFrame } from "./frames.js";
import { digest, parse } from "./messages.js";
import { checkMethod } from "./method.js";
import { fetchRelease, follow, openRecord, unpackCopy, type Origin } from "./release.js";
import { assigned, drawn, erases, verifyHead, verifyKeyrings, withdraws } from "./trust.js";

const read = (...path: string[]) => readFileSync(join(process.argv[2], ...path));
const [trust, frames, releases, method] = ["trust", "frames", "releases", "method"].map((name) =>
  JSON.parse(read(`${name}.json`).toString()),
);
const bytes = (text: string) => Buffer.from(text, "base64");
const envelope = (text: string) => parse("Envelope", bytes(text));
const origin: Origin = { record: async (name) => read("records", name), blob: async (name) => read("blobs", name) };

const anchor = { fleet: trust.fleet, root: bytes(trust.root), keyringVersion: trust.keyring_version };
const keyring = verifyKeyrings(anchor, trust.keyrings[0].envelopes.map(envelope));
const openHead = (text: string) => verifyHead(keyring, trust.name, envelope(text), trust.now);
const judge = (valid: boolean, attempt: () => unknown) => void (valid ? attempt() : assert.throws(attempt));

for (const { about, envelopes, valid } of trust.keyrings) {
  test(`keyrings: ${about}`, () => judge(valid, () => verifyKeyrings(anchor, envelopes.map(envelope))));
}

for (const { about, envelope: head, valid, assigned: versions = {}, sessions = {}, withdrawn, erased } of trust.heads) {
  test(`head: ${about}`, () => {
    judge(valid, () => openHead(head));
    for (const id in versions) assert.equal(assigned(openHead(head), id)?.version ?? null, versions[id]);
    for (const session in sessions) assert.equal(drawn(openHead(head), session)?.version, sessions[session]);
    if (!withdrawn) return;
    const all = Array.from({ length: openHead(head).sequence }, (_, index) => index + 1);
    assert.deepEqual(all.filter((version) => withdraws(openHead(head), version)), withdrawn);
    assert.deepEqual(all.filter((version) => erases(openHead(head), version)), erased);
  });
}

for (const { about, coding, payload, size, reference, sha256 } of frames) {
  test(`frame: ${about}`, () => {
    const decode = () => decodeFrame(coding, bytes(payload), size, reference && bytes(reference), method.E);
    if (sha256) assert.equal(digest(decode()), sha256);
    else assert.throws(decode);
  });
}

for (const { about, head, files, has_copy } of releases) {
  test(`release: ${about}`, async () => {
    const pointer = openHead(head).stable!;
    const record = await openRecord(origin, pointer);
    const ways = await Promise.all(record.recipes.map((recipe) => follow(origin, record, recipe, method.E)));
    if (has_copy) ways.push(unpackCopy(record, await origin.blob(pointer.release)));
    for (const built of ways) {
      for (const name in files) assert.equal(digest(built.get(name)!), files[name]);
    }
  });
}

test("U·Vᵀ is what E and P give", async () => {
  checkMethod(await fetchRelease(origin, openHead(releases[method.version - 1].head).stable!), method);
});
