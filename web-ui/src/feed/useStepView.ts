// What the page shows of a model: the latest steps, or those around one that the reader holds.

import { useCallback, useState } from "preact/hooks";

import { Refusal, withQuery } from "../api/client";
import type { Model, Plan, Step, Summary, Tick } from "../api/schema";
import { clamp } from "../numbers";
import { HISTORY_LENGTH, type Snapshot } from "./snapshot";
import type { Get } from "./source";
import { type Answer, useAnswer } from "./useAnswer";

/** Up to this many bucket timings in a step, the waterfall begins with all ranks. */
const FEW_TIMINGS = 2000;
/** The bucket timings that are fetched around a held step. */
const BLOCK_TIMINGS = 5000;
const FRAME_REST_MS = 700;
const SUMMARY_REST_MS = 1000;

/** A step with the plan that it ran under. */
export interface Frame {
  plan: Plan;
  step: Step;
}

/** A summary with the plan that it is of. */
export interface Report {
  plan: Plan;
  summary: Summary;
}

export interface StepView {
  ticks: Tick[];
  report: Report | null;
  /** Why the report is missing or out of date. */
  problem: string | null;
  frame: Answer<Frame>;
  /** The oldest and the newest step that can be held. */
  first: number;
  last: number;
  /** The step that the page is held at; null while it follows the job. */
  held: number | null;
  hold: (step: number | null) => void;
  /** While a step is held, the last one that the report covers. */
  reportUntil: number | null;
  /** Whether other steps can be shown. */
  canMove: boolean;
  rankCount: number;
  /** The one rank in the frame; null for all. */
  rank: number | null;
  showRank: (rank: number | null) => void;
}

/** A held step, and the last step of the history and the summary around it. */
interface Hold {
  step: number;
  until: number;
}

/** Nothing is asked of a job that is not `reachable`, so its last answers stay, with the steps around a held one. */
export function useStepView(snapshot: Snapshot, model: Model, reachable: boolean): StepView {
  const { source, ticks: latestTicks, incidentEvents } = snapshot;
  const lastTicked = latestTicks.at(-1)?.step ?? -1;
  const [hold, setHold] = useState<Hold | null>(null);
  const [chosenRank, setChosenRank] = useState<number | null>();
  const [heldVersion, setHeldVersion] = useState<number | null>(null);
  const [held, until] = [hold?.step ?? null, hold?.until ?? null];
  const news = hold === null ? lastTicked + incidentEvents : null;

  const askHistory = useCallback(
    (get: Get) => get<Tick[]>(withQuery("history", { last: HISTORY_LENGTH, until })),
    [until],
  );
  const heldTicks = useAnswer(source, reachable && until !== null ? askHistory : null, null, 0).value;
  const ticks = until !== null && heldTicks?.some((tick) => tick.step === held) ? heldTicks : latestTicks;

  // The buckets' figures are those of the last step's plan, which must be the held step's.
  const isUnderHeldPlan = (tick: Tick) => tick.plan_version === heldVersion && tick.step <= (until ?? -1);
  const reportUntil = ticks.findLast(isUnderHeldPlan)?.step ?? until;
  const askReport = useCallback(
    async (get: Get) => {
      const summary = await get<Summary>(withQuery("summary", { until: reportUntil }));
      return { summary, plan: await source.plan(get, summary.plan_version) };
    },
    [source, reportUntil],
  );
  const { value: report, problem } = useAnswer(source, reachable ? askReport : null, news, SUMMARY_REST_MS);

  // A summary of steps that are no longer kept whole has no ranks.
  const [rankCount, setRankCount] = useState(0);
  if (report !== null && ![0, rankCount].includes(report.summary.ranks.length))
    setRankCount(report.summary.ranks.length);
  const buckets = report?.plan.buckets.length ?? 0;
  const defaultRank = rankCount * buckets > FEW_TIMINGS ? 0 : null;
  const rank = chosenRank === undefined ? defaultRank : chosenRank;
  const blockSteps = clamp(Math.floor(BLOCK_TIMINGS / (buckets * (rank === null ? rankCount : 1))), 1, HISTORY_LENGTH);

  const askFrame = useCallback(
    async (get: Get) => {
      const step =
        hold === null
          ? await source.latestStep(get, rank)
          : await source.step(get, hold.step, rank, blockSteps, hold.until);
      if (step === undefined) throw new Refusal(404, "its timings are not kept");
      setHeldVersion(hold && step.plan_version);
      return { step, plan: await source.plan(get, step.plan_version) };
    },
    [source, hold, rank, blockSteps],
  );
  const fetched = reachable || hold === null ? [] : source.blockOf(rank);
  const canMove = reachable || fetched.some(({ step }) => step === held);
  const frame = useAnswer(source, canMove && rankCount > 0 ? askFrame : null, news, FRAME_REST_MS);

  const first = fetched[0]?.step ?? Math.min(model.first_step ?? 0, ticks[0]?.step ?? Infinity);
  // The frame may be ahead of the ticks, which are handed on only a few times a second.
  const last = fetched.at(-1)?.step ?? Math.max(lastTicked, frame.value?.step.step ?? 0, until ?? 0);
  const holdFor = (wanted: number | null): Hold | null => {
    if (wanted === null) return null;
    const step = clamp(wanted, first, last);
    const end = until ?? last;
    const isInView = step <= end && step > end - HISTORY_LENGTH;
    return { step, until: isInView ? end : Math.min(step + HISTORY_LENGTH / 2, last) };
  };
  const holdAt = (step: number | null) => setHold(holdFor(step));
  const showRank = (wanted: number | null) => {
    if (reachable) setChosenRank(wanted);
  };
  const moving = { first, last, held, hold: holdAt, canMove };
  return { ticks, report, reportUntil, problem, frame, ...moving, rankCount, rank, showRank };
}
