import { useMemo, useState } from "preact/hooks";

import type { Source } from "../feed/source";
import type { Frame, StepView } from "../feed/useStepView";
import { formatCount, formatDate } from "../format";
import { range } from "../numbers";
import { Problem } from "../Problem";
import { IconButton } from "../shell/Icon";
import { Chart } from "./Chart";
import { endOf, lanesOf, PHASES } from "./lanes";
import { Rows } from "./rows";
import { StepControls } from "./StepControls";
import { scaled, shifted, type Span, spanFor, within } from "./timeAxis";
import { TraceButton } from "./TraceButton";

const ZOOM_FACTOR = 2;
const PAN_SHARE = 0.25;
/** With more buckets than this, rows begin squeezed. */
const FEW_BUCKETS = 60;

interface Props {
  source: Source;
  view: StepView;
  frame: Frame;
  marked: number | null;
  isRecord: boolean;
  reachable: boolean;
}

/** One step, a row a bucket, with its controls. */
export function Waterfall({ source, view, frame: { plan, step }, marked, isRecord, reachable }: Props) {
  const lanes = useMemo(() => lanesOf(step.ranks), [step]);
  const stepUs = useMemo(() => endOf(lanes), [lanes]);
  const [earlierWhole, setWhole] = useState<Span | null>(null);
  const whole = spanFor(stepUs, earlierWhole);
  if (whole !== earlierWhole) setWhole(whole);

  const [chosenZoom, setZoomed] = useState<Span | null>(null);
  // A zoom is carried from step to step, and may lie beyond the end of this one.
  const zoomed = useMemo(
    () =>
      chosenZoom !== null && (chosenZoom.to > whole.to || chosenZoom.from >= stepUs)
        ? within(chosenZoom, { from: 0, to: stepUs })
        : chosenZoom,
    [chosenZoom, whole, stepUs],
  );
  const span = zoomed ?? whole;
  const zoom = (wanted: Span | null) => setZoomed(wanted && within(wanted, whole));
  const zoomIn = () => zoom(scaled(span, 1 / ZOOM_FACTOR));
  const zoomOut = () => zoom(scaled(span, ZOOM_FACTOR));

  const buckets = lanes[0]?.buckets.length ?? 0;
  const [chosenSqueeze, squeeze] = useState<boolean | null>(null);
  const isSqueezed = chosenSqueeze ?? buckets > FEW_BUCKETS;
  const rows = useMemo(() => new Rows(lanes.length, buckets, isSqueezed), [lanes.length, buckets, isSqueezed]);

  const current = view.held ?? step.step;
  const togglePause = () => view.hold(view.held === null ? step.step : null);
  const onKeyDown = (event: KeyboardEvent) => {
    const zoomKeys = { "+": zoomIn, "=": zoomIn, "-": zoomOut, "0": () => zoom(null) };
    const move = (sign: number) => () =>
      event.shiftKey ? zoom(shifted(span, sign * PAN_SHARE)) : view.canMove && view.hold(current + sign);
    const pause = () => reachable && !isRecord && togglePause();
    const action = { ...zoomKeys, ArrowLeft: move(-1), ArrowRight: move(1), " ": pause }[event.key];
    if (action === undefined || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };

  return (
    <section id="waterfall" class="card waterfall" aria-label="Waterfall">
      <header>
        <h2>Step {formatCount(step.step)}</h2>
        <StepControls
          view={view}
          current={current}
          canPause={reachable}
          onTogglePause={isRecord ? null : togglePause}
        />
        <div class="controls">
          <select
            aria-label="Ranks shown"
            value={view.rank ?? "all"}
            disabled={!reachable}
            onChange={({ currentTarget: { value } }) => view.showRank(value === "all" ? null : Number(value))}
          >
            <option value="all">All ranks</option>
            {range(0, view.rankCount).map((rank) => (
              <option key={rank} value={rank}>
                Rank {rank}
              </option>
            ))}
          </select>
          {!new Rows(lanes.length, buckets, true).areNamed && (
            <button type="button" onClick={() => squeeze(!isSqueezed)}>
              {isSqueezed ? "Show names" : "Fit rows"}
            </button>
          )}
          <div class="joined">
            <IconButton icon="minus" label="Zoom out" disabled={zoomed === null} onClick={zoomOut} />
            <IconButton icon="plus" label="Zoom in" onClick={zoomIn} />
          </div>
          <TraceButton
            source={source}
            until={step.step}
            rank={view.rank}
            reachable={reachable}
            disabled={!view.canMove}
          />
        </div>
      </header>
      {view.held !== null && view.frame.problem !== null && (
        <Problem cause={`Step ${formatCount(view.held)} cannot be shown: ${view.frame.problem}.`} />
      )}
      <div onKeyDown={onKeyDown}>
        <Chart plan={plan} lanes={lanes} rows={rows} span={span} marked={marked} onZoom={zoom} />
      </div>
      <footer>
        <span>
          {step.ended_unix_us !== null && `Ended ${formatDate(step.ended_unix_us)}. `}
          Drag to zoom; double-click for the whole step.
        </span>
        {PHASES.map(({ name, label }) => (
          <span key={name} class={`key ${name}`}>
            {label}
          </span>
        ))}
        <span class="key backward-end">End of backward</span>
        <span class="key exposed-band">Exposed</span>
      </footer>
    </section>
  );
}
