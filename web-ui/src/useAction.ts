// Something that the reader starts, and that may fail.

import { useState } from "preact/hooks";

import { causeOf } from "./api/client";

/** `run` does some work; `busy` names what is under way, and `problem` says why the last work failed. */
export function useAction() {
  const [busy, setBusy] = useState<string | null>(null);
  const [problem, setProblem] = useState<string | null>(null);
  const run = (doing: string, work: () => Promise<unknown>) => {
    setBusy(doing);
    setProblem(null);
    work()
      .catch((error: unknown) => setProblem(causeOf(error)))
      .finally(() => setBusy(null));
  };
  return { busy, problem, run, forget: () => setProblem(null) };
}
