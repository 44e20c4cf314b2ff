// Builds the page outside the tree, and fails if dist/ was built from other sources or lacks a file.

import console from "node:console";
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import process from "node:process";
import { build } from "vite";

import { HASH_FILE, ROOT } from "./source-hash.js";

/**
 * @param {string} committed
 * @param {string} fresh
 * @returns {string | null} why the committed build cannot stand for the fresh one
 */
function difference(committed, fresh) {
  const missing = readdirSync(fresh).find((name) => !existsSync(join(committed, name)));
  if (missing !== undefined) return `lacks ${missing}`;
  const isCurrent = readFileSync(join(committed, HASH_FILE)).equals(readFileSync(join(fresh, HASH_FILE)));
  return isCurrent ? null : "is older than its sources";
}

const outDir = mkdtempSync(join(tmpdir(), "bucketline-page-"));
try {
  await build({ root: ROOT, logLevel: "warn", build: { outDir, emptyOutDir: true } });
  const problem = difference(join(ROOT, "dist"), outDir);
  if (problem !== null) {
    console.error(`web-ui/dist ${problem}: run \`npm run build\` in web-ui and commit the result`);
    process.exitCode = 1;
  }
} finally {
  rmSync(outDir, { recursive: true });
}
