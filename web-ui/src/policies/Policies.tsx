import { useMemo, useState } from "preact/hooks";

import type { Model, Plan, Suggestion } from "../api/schema";
import type { Snapshot } from "../feed/snapshot";
import { Comparison } from "./Comparison";
import { Editor } from "./Editor";
import { Log } from "./Log";
import { Swaps } from "./Swaps";

interface Props {
  snapshot: Snapshot;
  model: Model;
  plan: Plan | null;
  suggested: Suggestion | null;
  reachable: boolean;
}

/** Trying a policy, seeing whether it helped, and going back. */
export function Policies({ snapshot: { source, policies, log, ticks }, model, plan, suggested, reachable }: Props) {
  const { swaps, applied, replanned, rebuilt } = policies;
  const base = swaps.find(({ state }) => state === "pending") ?? applied[0];
  // A choice lasts until the next swap, which is then the one to look at.
  const [choice, setChoice] = useState<{ id: number; whileActive: number | undefined } | null>(null);
  const activeId = replanned[0]?.id;
  const position = Math.max(
    replanned.findIndex(({ id }) => id === choice?.id && choice.whileActive === activeId),
    0,
  );
  const [next, after, before] = [replanned[position - 1], replanned[position], replanned[position + 1]];
  const logList = useMemo(() => <Log lines={log} />, [log]);

  return (
    <div class="policies">
      {reachable && !model.record && !model.can_change && (
        <p class="notice">This token can only read. Changing a policy needs the job's main token.</p>
      )}
      {model.can_change && (
        <Editor
          source={source}
          base={base}
          plan={plan}
          suggested={suggested}
          planVersion={ticks.at(-1)?.plan_version}
          reachable={reachable}
        />
      )}
      <div class="outcome">
        {after !== undefined && before !== undefined && (
          <Comparison
            key={after.id}
            source={source}
            before={before}
            after={after}
            next={next}
            rebuilt={rebuilt}
            latest={ticks.at(-1)}
            reachable={reachable}
          />
        )}
        <Swaps
          source={source}
          policies={policies}
          compared={after?.id}
          canChange={reachable && model.can_change}
          onCompare={(id) => setChoice({ id, whileActive: activeId })}
        />
      </div>
      {logList}
    </div>
  );
}
