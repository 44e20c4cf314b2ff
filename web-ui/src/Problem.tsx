import { useEffect, useRef } from "preact/hooks";

import { Prose } from "./Prose";

/** Why something that the reader asked for failed, if it did. It scrolls into view, so as not to be missed. */
export function Problem({ cause }: { cause: string | null }) {
  const textRef = useRef<HTMLParagraphElement>(null);
  useEffect(() => {
    textRef.current?.scrollIntoView({ block: "nearest" });
  }, [cause]);
  if (cause === null) return null;
  return (
    <p ref={textRef} class="problem" role="alert">
      <Prose text={cause} />
    </p>
  );
}
