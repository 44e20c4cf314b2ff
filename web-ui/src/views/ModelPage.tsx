import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";

import type { Frame, Snapshot } from "../feed/timeline";
import { useFeed } from "../feed/useFeed";
import { BucketTable } from "./BucketTable";
import { Headline } from "./Headline";
import { History } from "./History";
import { Policies } from "./Policies";
import { Placeholder, Shell } from "./Shell";
import { TokenForm } from "./TokenForm";
import { Waterfall } from "./Waterfall";

/** The page of one model. */
export function ModelPage({ token, model, picker }: { token: string; model: number; picker: ComponentChildren }) {
  const { connection, snapshot } = useFeed(token, model);
  if (connection.state === "unauthorized") return <TokenForm problem="wrong" />;
  return (
    <Shell connection={connection} picker={picker}>
      {snapshot !== null && <Figures snapshot={snapshot} />}
    </Shell>
  );
}

function Figures({ snapshot }: { snapshot: Snapshot }) {
  const [pausedFrame, setPausedFrame] = useState<Frame | null>(null);
  const { plan, step } = pausedFrame ?? snapshot.frame;
  const latest = snapshot.history.at(-1);
  const togglePause = () => setPausedFrame(pausedFrame === null ? snapshot.frame : null);

  return (
    <>
      {latest !== undefined && (
        <div class="overview">
          <Headline latest={latest} snapshot={snapshot} />
          <History history={snapshot.history} lostEvents={snapshot.lostEvents} />
        </div>
      )}
      {step === null ? (
        <Placeholder title="No step yet">Timings appear once a backward pass has run under this plan.</Placeholder>
      ) : (
        <Waterfall plan={plan} step={step} isPaused={pausedFrame !== null} onTogglePause={togglePause} />
      )}
      <BucketTable plan={plan} step={step} />
      <Policies {...snapshot.policies} />
    </>
  );
}
