import { useState } from "preact/hooks";

import { useFileDrop } from "../useFileDrop";

/** Says so when files are dropped while the page cannot upload them. */
export function StrayDrop() {
  const [names, setNames] = useState<string[]>([]);
  useFileDrop(window, (files) => setNames(files.map(({ name }) => name)));
  if (names.length === 0) return null;
  return (
    <p class="notice warning stray-drop" role="alert">
      <strong>
        {names.join(", ")} {names.length === 1 ? "was" : "were"} not uploaded.
      </strong>{" "}
      That needs a running job, a connection to it and its main token.{" "}
      <button type="button" class="link" onClick={() => setNames([])}>
        Dismiss
      </button>
    </p>
  );
}
