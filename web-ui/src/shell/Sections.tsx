import { useState } from "preact/hooks";

import type { Model } from "../api/records";
import type { Snapshot } from "../feed/timeline";
import { useScene } from "../feed/useScene";
import { Findings } from "../overview/Findings";
import { Headline } from "../overview/Headline";
import { History } from "../overview/History";
import { Policies } from "../policies/Policies";
import { BucketTable } from "../tables/BucketTable";
import { RankTable } from "../tables/RankTable";
import { Waterfall } from "../waterfall/Waterfall";
import { Placeholder } from "./Shell";

interface Props {
  snapshot: Snapshot;
  model: Model;
  /** Whether the server answers for this model. */
  reachable: boolean;
}

/** A model's figures from the verdict down to the details, and the choices that they share. */
export function Sections({ snapshot, model, reachable }: Props) {
  const scene = useScene(snapshot, model, reachable);
  const { report, frame } = scene;
  // A bucket's number means nothing under another plan.
  const [mark, setMark] = useState<{ version: number; bucket: number } | null>(null);
  const markedIn = (version?: number) => (mark !== null && mark.version === version ? mark.bucket : null);
  const markBucket = (bucket: number | null) =>
    setMark(report === null || bucket === null ? null : { version: report.plan.version, bucket });

  const show = (rank: number | null, bucket: number | null) => {
    if (rank !== null) scene.showRank(rank);
    markBucket(bucket);
    document.getElementById("waterfall")?.scrollIntoView({ block: "nearest" });
  };
  return (
    <>
      {reachable && scene.problem !== null && (
        <p class="notice warning">The figures cannot be fetched: {scene.problem}.</p>
      )}
      {scene.ticks.length === 0 && (
        <Placeholder title="No step yet">Timings appear once a backward pass has run.</Placeholder>
      )}
      {scene.ticks.length > 0 && report !== null && (
        <>
          <div class="overview">
            <Headline summary={report.summary} isPaused={scene.held !== null && !model.record} />
            <Findings summary={report.summary} onShow={show} />
          </div>
          <History
            scene={scene}
            summary={report.summary}
            swaps={snapshot.policies.applied}
            lostEvents={snapshot.lostEvents}
            onChoose={reachable ? scene.hold : null}
          />
        </>
      )}
      {frame.value !== null && (
        <Waterfall
          source={snapshot.source}
          scene={scene}
          frame={frame.value}
          marked={markedIn(frame.value.plan.version)}
          isRecord={model.record}
          reachable={reachable}
        />
      )}
      {report !== null && <BucketTable report={report} marked={markedIn(report.plan.version)} onMark={markBucket} />}
      {report !== null && report.summary.ranks.length > 0 && (
        <RankTable ranks={report.summary.ranks} shown={scene.rank} onShow={scene.showRank} />
      )}
      <Policies snapshot={snapshot} model={model} plan={report?.plan ?? null} reachable={reachable} />
    </>
  );
}
