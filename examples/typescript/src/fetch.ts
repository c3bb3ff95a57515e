// EPAUP_INVITE=... node dist/fetch.js NAME FOLDER [method.json]
import { mkdirSync, mkdtempSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { check } from "./messages.js";
import { checkMethod } from "./method.js";
import { fetchRelease, type Files } from "./release.js";
import { connect, parseInvite } from "./transmitter.js";
import { verifyHead, verifyKeyrings } from "./trust.js";

function save(files: Files, folder: string): void {
  const draft = mkdtempSync(`${folder}.partial-`);
  try {
    for (const [name, bytes] of files) {
      mkdirSync(dirname(join(draft, name)), { recursive: true });
      writeFileSync(join(draft, name), bytes);
    }
    renameSync(draft, folder);
  } finally {
    rmSync(draft, { recursive: true, force: true });
  }
}

async function main([name, folder, method]: string[]): Promise<void> {
  check(folder, "usage: EPAUP_INVITE=... node dist/fetch.js NAME FOLDER [method.json]");
  const invite = parseInvite(process.env.EPAUP_INVITE?.trim() ?? "");
  const transmitter = connect(invite, name);
  try {
    const state = await transmitter.list();
    check(state.heads.length, `nothing is published as ${name}`);
    const keyring = verifyKeyrings(invite, state.keyrings);
    const { stable } = verifyHead(keyring, name, state.heads[0].head, Date.now() / 1000);
    check(stable, `${name} is retired`);
    const files = await fetchRelease(transmitter, stable);
    const errors = method ? checkMethod(files, JSON.parse(readFileSync(method, "utf8"))) : undefined;
    save(files, resolve(folder));
    console.log(JSON.stringify({ name, version: stable.version, digest: stable.release, errors }));
  } finally {
    transmitter.close();
  }
}

await main(process.argv.slice(2)).catch((error: Error) => {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
});
