import type { Fault } from "../api/schema";
import type { PolicyHistory } from "../feed/policyHistory";
import type { Source } from "../feed/source";
import { formatCount } from "../format";
import { Problem } from "../Problem";
import { useAction } from "../useAction";
import { Choices } from "./Choices";

interface Props {
  source: Source;
  policies: PolicyHistory;
  compared: number | undefined;
  canChange: boolean;
  onCompare: (id: number) => void;
}

/** The history of policies, newest first, with a way back to each entry. */
export function Swaps({ source, policies, compared, canChange, onCompare }: Props) {
  const { swaps, applied, replanned, rebuilt } = policies;
  const comparable = new Set(replanned.slice(0, -1).map(({ id }) => id));
  const { busy, problem, run } = useAction();
  const rollBack = ({ detail: clicks }: MouseEvent, swap: number) => {
    // The first click of two adds an entry, which moves another entry's button under the pointer.
    if (clicks <= 1) run("Rolling back", () => source.client.send("PUT", source.path("policy"), { swap }));
  };
  return (
    <section class="card swaps" aria-label="Swaps">
      <header>
        <h2>Swaps</h2>
        <p>The policies that this model has had, newest first</p>
      </header>
      <Problem cause={problem} />
      <ol tabIndex={0}>
        {swaps.map((swap) => {
          const { id, step, fault } = swap;
          const state = swap === applied[0] ? "active" : swap.state;
          return (
            <li key={id} aria-label={`Swap ${id}`}>
              <div>
                <strong>#{id}</strong> {state !== "applied" && <span class={`badge ${state}`}>{state}</span>}
                {step !== null && <p>from step {formatCount(step)}</p>}
              </div>
              <Choices swap={swap} rebuilt={rebuilt} />
              <div class="controls">
                {comparable.has(id) && id !== compared && (
                  <button type="button" onClick={() => onCompare(id)}>
                    Compare
                  </button>
                )}
                {canChange && state === "applied" && (
                  <button type="button" disabled={busy !== null} onClick={(event) => rollBack(event, id)}>
                    Roll back
                  </button>
                )}
              </div>
              {fault !== null && <FaultReport fault={fault} />}
            </li>
          );
        })}
      </ol>
    </section>
  );
}

function FaultReport({ fault: { policy, rank, step, error } }: { fault: Fault }) {
  return (
    <details class="problem">
      <summary>
        <code class="name">{policy}</code> failed on rank {rank} in step {formatCount(step)}: {error.split("\n", 1)[0]}
      </summary>
      <pre>{error}</pre>
    </details>
  );
}
