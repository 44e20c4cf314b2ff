import { useState } from "preact/hooks";

import type { Spread, Summary, Tick } from "../api/schema";
import type { AppliedSwap } from "../feed/policyHistory";
import type { StepView } from "../feed/useStepView";
import { countOf, formatCount, formatRange, formatScale, formatShare, formatTick, formatTime } from "../format";
import { range } from "../numbers";
import { type Measure, Trend, wasSkipped } from "./Trend";

const time = { format: formatTime, formatAxis: formatTick };
const SPREAD_MEASURES: (Measure & { key: keyof Tick & keyof Summary & `${string}_${"us" | "share"}` })[] = [
  { key: "step_us", title: "Step time", colour: "backward", ...time },
  { key: "exposed_us", title: "Exposed time", colour: "exposed", ...time },
  {
    key: "hidden_share",
    title: "Transfers hidden behind backward",
    colour: "transferring",
    format: formatShare,
    formatAxis: formatShare,
    most: 1,
  },
];
const WAIT_BEFORE: Measure = { key: "wait_before_us", title: "Waiting before backward", colour: "waiting", ...time };
/** The wait before backward gets a chart from this share of the time on. */
const NOTABLE_SHARE = 0.01;
const LOSS_SCALE: Measure = {
  key: "loss_scale",
  title: "Loss scale",
  colour: "live",
  format: formatScale,
  formatAxis: formatScale,
  intervals: range(-16, 64).map((exponent) => 2 ** exponent),
};

interface Props {
  view: StepView;
  summary: Summary;
  swaps: AppliedSwap[];
  onChoose: ((step: number) => void) | null;
}

/** The headline figures, each with its course over the recent steps. */
export function History({ view: { ticks, held }, summary, swaps, onChoose }: Props) {
  const [pointed, point] = useState<number | null>(null);
  const pointedTick = ticks.find(({ step }) => step === pointed);
  const skipped = ticks.filter(wasSkipped).length;
  const lossScale = ticks.findLast((tick) => tick.loss_scale !== null)?.loss_scale ?? null;
  const waitsBefore = (summary.lost_share ?? 0) - (summary.exposed_share ?? 0) >= NOTABLE_SHARE;
  const waits = summary.wait_before_us;

  const card = (measure: Measure, figure: number | null, note: string) => {
    const text = (value: number | null) => (value === null ? "–" : measure.format(value));
    return (
      <section key={measure.key} aria-label={measure.title}>
        <h2>{measure.title}</h2>
        <p>
          <strong>{text(pointedTick === undefined ? figure : pointedTick[measure.key])}</strong>
          {pointedTick === undefined ? note : `in step ${formatCount(pointedTick.step)}`}
        </p>
        <Trend measure={measure} ticks={ticks} swaps={swaps} held={held} onPoint={point} onChoose={onChoose} />
      </section>
    );
  };
  const spreadWords = ({ format }: Measure, spread: Spread | null) =>
    spread === null ? "" : formatRange(format(spread.p10), format(spread.p90));
  return (
    <section class="card history" aria-label="History">
      <div class="trends">
        {SPREAD_MEASURES.map((measure) =>
          card(measure, summary[measure.key]?.p50 ?? null, spreadWords(measure, summary[measure.key])),
        )}
        {waitsBefore && card(WAIT_BEFORE, waits?.p50 ?? null, spreadWords(WAIT_BEFORE, waits))}
        {lossScale !== null && card(LOSS_SCALE, lossScale, "")}
      </div>
      <footer>
        <span>Median, and 10th to 90th percentile.{onChoose !== null && " Click to see a step."}</span>
        <span class="key swap">Swap</span>
        {(skipped > 0 || lossScale !== null) && (
          <span class="key skipped">
            {formatCount(skipped)} of {countOf(ticks.length, "step")} overflowed or skipped
          </span>
        )}
      </footer>
    </section>
  );
}
