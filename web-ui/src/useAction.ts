// Something that the reader starts, and that may fail.

import { useRef, useState } from "preact/hooks";

import { causeOf } from "./api/client";

/**
 * `run` does some work, after any that is under way. `busy` names the work in hand, and `problem` has a paragraph for
 * each failure since work last began from rest.
 */
export function useAction() {
  const [busy, setBusy] = useState<string | null>(null);
  const [problem, setProblem] = useState<string | null>(null);
  const lastRef = useRef<Promise<void> | null>(null);
  const run = (doing: string, work: () => Promise<unknown>) => {
    if (lastRef.current === null) setProblem(null);
    const turn: Promise<void> = (lastRef.current ?? Promise.resolve()).then(async () => {
      setBusy(doing);
      try {
        await work();
      } catch (error) {
        setProblem((earlier) => (earlier === null ? causeOf(error) : `${earlier}\n\n${causeOf(error)}`));
      }
      if (lastRef.current !== turn) return;
      lastRef.current = null;
      setBusy(null);
    });
    lastRef.current = turn;
  };
  return { busy, problem, run, forget: () => setProblem(null) };
}
