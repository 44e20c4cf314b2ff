import { defineConfig } from "vite";

import { sourceHashPlugin } from "./scripts/source-hash.js";

export default defineConfig({
  // Relative URLs keep the page working behind a path prefix.
  base: "./",
  plugins: [sourceHashPlugin()],
  build: {
    // The Content-Security-Policy allows no data: URLs.
    assetsInlineLimit: 0,
    license: { fileName: "licenses.md" },
    modulePreload: false,
    // Cargo notices that an embedded file changed, but not that one with a new name appeared.
    rolldownOptions: { output: { entryFileNames: "page.js", assetFileNames: "page[extname]" } },
  },
});
