import type { Keyed, PolicySnapshot } from "../feed/policyTrail";
import type { Fault, LogLine, PolicyChoice, Swap } from "../feed/records";
import { countOf, formatCount } from "../format";

const HASH_DIGITS = 8;

/** The history of swaps and the guests' log, newest first. */
export function Policies({ swaps, looseFaults, log }: PolicySnapshot) {
  // A swap that waited may take hold after a later one that a fault made.
  const latestStep = Math.max(...swaps.map((swap) => swap.step ?? -1));
  const active = swaps.find((swap) => swap.state === "applied" && swap.step === latestStep);
  const swapCount = swaps[0]?.id ?? 0;
  return (
    <section class="card policies" aria-label="Policies">
      <header>
        <h2>Policies</h2>
        <p>
          {countOf(swapCount, "swap")}
          {swaps.length > 0 && swaps.length < swapCount && `, the last ${swaps.length} shown`} · newest first
        </p>
      </header>
      <div>
        <h3>History</h3>
        <ul aria-label="Swaps" tabIndex={0}>
          {looseFaults.map((fault) => (
            <li key={`fault ${fault.key}`} class="swap">
              <FaultReport fault={fault} />
            </li>
          ))}
          {swaps.map((swap) => (
            <Entry key={swap.id} swap={swap} isActive={swap === active} />
          ))}
        </ul>
      </div>
      <div>
        <h3>Log</h3>
        {log.length === 0 ? (
          <p>No policy has written anything.</p>
        ) : (
          <ul aria-label="Log" tabIndex={0}>
            {log.map((line) => (
              <Line key={line.key} line={line} />
            ))}
          </ul>
        )}
      </div>
    </section>
  );
}

function Entry({ swap, isActive }: { swap: Swap; isActive: boolean }) {
  const badge = isActive ? "active" : swap.state;
  return (
    <li class="swap">
      <div>
        <span class="muted">#{swap.id}</span> {swap.step !== null && `step ${formatCount(swap.step)} `}
        {badge !== "applied" && <span class={`badge ${badge}`}>{badge}</span>}
      </div>
      <dl>
        <Choice kind="bucketing" choice={swap.bucketing} />
        <Choice kind="reduction" choice={swap.reduction} />
      </dl>
      {swap.fault !== null && <FaultReport fault={swap.fault} />}
    </li>
  );
}

function Choice({ kind, choice }: { kind: string; choice: PolicyChoice | null }) {
  const config = JSON.stringify(choice?.config ?? {});
  return (
    <>
      <dt class="muted">{kind}</dt>
      <dd>
        {choice === null ? "taken out" : <code class="name">{choice.name}</code>}{" "}
        {choice?.sha256 && (
          <code class="muted" title={`SHA-256 ${choice.sha256}`}>
            {choice.sha256.slice(0, HASH_DIGITS)}
          </code>
        )}{" "}
        {config !== "{}" && <code>{config}</code>}
      </dd>
    </>
  );
}

function FaultReport({ fault: { policy, rank, step, error } }: { fault: Fault }) {
  return (
    <details class="fault">
      <summary>
        <code class="name">{policy}</code> failed on rank {rank} in step {formatCount(step)}: {error.split("\n", 1)[0]}
      </summary>
      <pre>{error}</pre>
    </details>
  );
}

function Line({ line: { step, rank, policy, level, text } }: { line: Keyed<LogLine> }) {
  return (
    <li class="line">
      <span class="muted">
        step {formatCount(step)} · rank {rank} · {policy}
      </span>{" "}
      {level !== "info" && <span class={`badge ${level}`}>{level}</span>} <code>{text}</code>
    </li>
  );
}
