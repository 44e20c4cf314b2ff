// A hash of everything that dist/ is built from. The built bytes may vary with the toolchain; this does not.

import { createHash } from "node:crypto";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath, URL } from "node:url";

/** The page's folder. */
export const ROOT = fileURLToPath(new URL("..", import.meta.url));
/** The file in dist/ that holds the hash. */
export const HASH_FILE = "sources.sha256";

const SOURCES = ["index.html", "package-lock.json", "package.json", "public", "src", "tsconfig.json", "vite.config.js"];

/**
 * @param {string} path relative to ROOT
 * @returns {string[]} the files at or under it, without declarations of types and the hidden ones that editors leave
 */
function filesAt(path) {
  if (!statSync(join(ROOT, path)).isDirectory()) return [path];
  const names = readdirSync(join(ROOT, path)).filter((name) => !name.startsWith(".") && !name.endsWith(".d.ts"));
  return names.sort().flatMap((name) => filesAt(`${path}/${name}`));
}

function sourceHash() {
  const hash = createHash("sha256");
  for (const path of SOURCES.flatMap(filesAt)) {
    const contents = readFileSync(join(ROOT, path));
    hash.update(`${path}\0${contents.length}\0`).update(contents);
  }
  return hash.digest("hex");
}

/** @returns {import("vite").Plugin} a plugin that writes HASH_FILE beside the built page */
export function sourceHashPlugin() {
  return {
    name: "source-hash",
    generateBundle() {
      this.emitFile({ type: "asset", fileName: HASH_FILE, source: `${sourceHash()}\n` });
    },
  };
}
