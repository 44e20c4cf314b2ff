import { useState } from "preact/hooks";

import type { Finding, Model, Suggestion } from "../api/schema";
import type { Snapshot } from "../feed/snapshot";
import { useStepView } from "../feed/useStepView";
import { Gradients } from "../gradients/Gradients";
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

const INCIDENT_KINDS = ["nonfinite-gradient", "replicas-differ"];

const scrollTo = (id: string) => document.getElementById(id)?.scrollIntoView({ block: "nearest" });

/** A model's figures from the verdict down to the details, and the choices that they share. */
export function Sections({ snapshot, model, reachable }: Props) {
  const view = useStepView(snapshot, model, reachable);
  const { report, frame } = view;
  // A bucket's number means nothing under another plan.
  const [mark, setMark] = useState<{ version: number; bucket: number } | null>(null);
  const markedIn = (version?: number) => (mark !== null && mark.version === version ? mark.bucket : null);
  const markBucket = (bucket: number | null) =>
    setMark(report === null || bucket === null ? null : { version: report.plan.version, bucket });

  // Each click gives a new object, so that the same policy can be previewed again.
  const [suggested, suggest] = useState<Suggestion | null>(null);

  const show = ({ kind, rank, bucket }: Finding) => {
    if (rank !== null) view.showRank(rank);
    markBucket(bucket);
    scrollTo(kind === "odd-norm" ? "gradients" : "waterfall");
  };
  const problem = view.problem ?? (view.held === null && frame.value !== null ? frame.problem : null);
  const followsTheJob = reachable && view.held === null;
  const namesIncident = report?.summary.findings.some(({ kind }) => INCIDENT_KINDS.includes(kind));
  return (
    <>
      {reachable && problem !== null && <p class="notice warning">The figures cannot be fetched: {problem}.</p>}
      {snapshot.incidentEvents > 0 && !followsTheJob && !namesIncident && (
        <p class="notice warning" role="alert" aria-label="Later incident">
          <strong>After the steps that are shown, a gradient was not finite or the replicas differed.</strong>
        </p>
      )}
      {view.ticks.length === 0 && (
        <Placeholder title="No step yet">Timings appear once a backward pass has run.</Placeholder>
      )}
      {view.ticks.length > 0 && report !== null && (
        <>
          <div class="overview">
            <Headline summary={report.summary} isPaused={view.held !== null && !model.record} />
            <Findings
              summary={report.summary}
              onShow={show}
              firstStep={reachable ? view.first : null}
              onShowStep={(step) => {
                view.hold(step);
                scrollTo("waterfall");
              }}
              onPreview={reachable && model.can_change ? (suggestion) => suggest({ ...suggestion }) : null}
            />
          </div>
          <History
            view={view}
            summary={report.summary}
            swaps={snapshot.policies.applied}
            onChoose={reachable ? view.hold : null}
          />
        </>
      )}
      {frame.value !== null && (
        <Waterfall
          source={snapshot.source}
          view={view}
          frame={frame.value}
          marked={markedIn(frame.value.plan.version)}
          isRecord={model.record}
          reachable={reachable}
        />
      )}
      {report !== null && view.ticks.some((tick) => tick.gradient_norm !== null) && (
        <Gradients
          source={snapshot.source}
          view={view}
          report={report}
          bucket={markedIn(report.plan.version)}
          onChoose={markBucket}
          reachable={reachable}
        />
      )}
      {report !== null && <BucketTable report={report} marked={markedIn(report.plan.version)} onMark={markBucket} />}
      {report !== null && report.summary.ranks.length > 0 && (
        <RankTable summary={report.summary} shown={view.rank} onShow={view.showRank} />
      )}
      <Policies
        snapshot={snapshot}
        model={model}
        plan={report?.plan ?? null}
        suggested={suggested}
        reachable={reachable}
      />
    </>
  );
}
