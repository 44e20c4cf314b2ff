import type { Swap } from "../api/schema";
import { KINDS } from "./drafts";

const HASH_DIGITS = 8;

/** A swap's two policies, each with its config. */
export function Choices({ swap }: { swap: Swap }) {
  return (
    <ul class="choices">
      {KINDS.map((kind) => {
        const choice = swap[kind];
        if (choice === null) return <li key={kind}>{kind} taken out</li>;
        const config = JSON.stringify(choice.config ?? {});
        return (
          <li key={kind}>
            <code class="name" title={`${kind}, SHA-256 ${choice.sha256?.slice(0, HASH_DIGITS) ?? "unknown"}`}>
              {choice.name}
            </code>{" "}
            {config !== "{}" && <code class="muted">{config}</code>}
          </li>
        );
      })}
    </ul>
  );
}
