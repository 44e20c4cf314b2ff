import type { Swap } from "../api/schema";
import { formatHash } from "../format";
import { KINDS } from "./drafts";

/** A swap's two policies, each with its config, and with its hash if its name is among the `rebuilt`. */
export function Choices({ swap, rebuilt }: { swap: Swap; rebuilt: Set<string> }) {
  return (
    <ul class="choices">
      {KINDS.map((kind) => {
        const choice = swap[kind];
        if (choice === null) return <li key={kind}>{kind} taken out</li>;
        const config = JSON.stringify(choice.config ?? {});
        return (
          <li key={kind}>
            <code class="name" title={`${kind}, SHA-256 ${formatHash(choice.sha256)}`}>
              {choice.name}
            </code>{" "}
            {rebuilt.has(choice.name) && <span class="muted">build {formatHash(choice.sha256)} </span>}
            {config !== "{}" && <code class="muted">{config}</code>}
          </li>
        );
      })}
    </ul>
  );
}
