// The three calls that a reader needs: step 1 of docs/format.md.
import { X509Certificate } from "node:crypto";
import grpc from "@grpc/grpc-js";
import { check, parse, serialise, type Messages } from "./messages.js";
import type { Origin } from "./release.js";

export function parseInvite(text: string): Messages["Invite"] {
  check(text.startsWith("epaup1_"), "this is not an invite; get one from `epaup-tx invite`");
  return parse("Invite", Buffer.from(text.slice("epaup1_".length), "base64url"));
}

export function connect(invite: Messages["Invite"], name: string) {
  const authority = Buffer.from(new X509Certificate(invite.caCertificate).toString());
  const client = new grpc.Client(invite.address, grpc.credentials.createSsl(authority), {
    "grpc.ssl_target_name_override": invite.serverName || "epaup-transmitter",
    "grpc.max_receive_message_length": 64 << 20,
  });
  const metadata = new grpc.Metadata();
  metadata.set("authorization", `Bearer ${invite.token}`);

  // On the wire, a unary call is a stream of one reply.
  function call<T extends keyof Messages>(method: string, request: object, reply: T): Promise<Messages[T][]> {
    const write = (message: object) => serialise(`${method}Request`, message);
    const read = (bytes: Buffer) => parse(reply, bytes);
    return client.makeServerStreamRequest(`/epaup.v1.Transmitter/${method}`, write, read, request, metadata).toArray();
  }

  const origin: Origin = {
    record: async (record) => (await call("GetRecord", { name, record }, "GetRecordResponse"))[0].record,
    hasCopy: async ({ record, release }) =>
      release in (await call("GetRecord", { name, record, withRoute: true }, "GetRecordResponse"))[0].whole,
    blob: async (blob) => Buffer.concat((await call("Fetch", { name, blob }, "Chunk")).map(({ data }) => data)),
  };
  return {
    ...origin,
    list: async () => (await call("List", { patterns: [name] }, "State"))[0],
    close: () => client.close(),
  };
}
