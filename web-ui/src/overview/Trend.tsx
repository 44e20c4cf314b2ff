import { useCallback, useContext, useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";

import type { Tick } from "../api/schema";
import type { AppliedSwap } from "../feed/policyHistory";
import { greatest, quantile } from "../numbers";
import { FONT, plotAxis, stepAxis, usePlot } from "../plot";
import { colour, ThemeContext } from "../shell/theme";

const HEIGHT = 92;

/** A figure of the ticks, and how it is drawn. */
export interface Measure {
  key: "step_us" | "wait_before_us" | "exposed_us" | "hidden_share" | "loss_scale";
  title: string;
  colour: string;
  format: (value: number) => string;
  formatAxis: (value: number) => string;
  /** The top of its axis, if that is fixed. */
  most?: number;
  /** Where its axis is labelled, if not at round numbers. */
  intervals?: number[];
}

interface Props {
  measure: Measure;
  ticks: Tick[];
  swaps: AppliedSwap[];
  held: number | null;
  onPoint: (step: number | null) => void;
  onChoose: ((step: number) => void) | null;
}

export const wasSkipped = (tick: Tick) => tick.skipped || tick.overflowed;

/** A few spikes, such as the first step's, run off the top, so that they do not flatten the rest. */
function ceiling(plot: uPlot): number {
  const values = Array.from(plot.data[1] ?? [], (value) => value ?? 0);
  return Math.max(Math.min(greatest(values), 2 * quantile(values, 0.95)), 1) * 1.1;
}

/** Draws swaps, skipped steps and the held step over the curve. */
function drawMarks(plot: uPlot, { ticks, swaps, held }: Props): void {
  const { ctx: pen, bbox } = plot;
  const pixel = uPlot.pxRatio;
  const xOf = (step: number) => Math.round(plot.valToPos(step, "x", true));
  const isInView = (step: number) => step >= (ticks[0]?.step ?? 0) && step <= (ticks.at(-1)?.step ?? 0);
  pen.save();
  pen.font = `${10 * pixel}px ${FONT}`;
  pen.textAlign = "center";
  pen.textBaseline = "bottom";
  pen.fillStyle = colour("text");
  let labelledX = Infinity;
  for (const { id, step } of swaps.filter((swap) => swap.id > 0 && isInView(swap.step))) {
    pen.fillRect(xOf(step), bbox.top, pixel, bbox.height);
    if (labelledX - xOf(step) < 22 * pixel) continue;
    labelledX = xOf(step);
    pen.fillText(`#${id}`, labelledX, bbox.top);
  }
  pen.fillStyle = colour("accent");
  if (held !== null && isInView(held)) pen.fillRect(xOf(held) - pixel, bbox.top, 2 * pixel, bbox.height);
  pen.fillStyle = colour("alert");
  pen.font = `bold ${13 * pixel}px ${FONT}`;
  for (const { step } of ticks.filter(wasSkipped)) pen.fillText("×", xOf(step), bbox.top + 10 * pixel);
  pen.restore();
}

function options(measure: Measure, width: number, latest: () => Props): uPlot.Options {
  const stepUnder = (plot: uPlot) => plot.data[0][plot.cursor.idx ?? -1] ?? null;
  return {
    width,
    height: HEIGHT,
    padding: [12, 12, 0, 0],
    legend: { show: false },
    // By default uPlot swallows a click in which the pointer moved at all.
    cursor: { y: false, drag: { x: false, y: false, click: () => undefined }, sync: { key: "history" } },
    scales: { x: { time: false }, y: { range: (plot) => [0, measure.most ?? ceiling(plot)] } },
    axes: [
      stepAxis,
      {
        ...plotAxis,
        size: 46,
        space: 22,
        ...(measure.intervals && { incrs: measure.intervals }),
        grid: { stroke: () => colour("line"), width: 1 },
        values: (_plot, values) => values.map((value) => (value === 0 ? "" : measure.formatAxis(value))),
      },
    ],
    series: [
      {},
      {
        stroke: () => colour(measure.colour),
        fill: () => `${colour(measure.colour)}22`,
        width: 1.25,
        points: { show: false },
      },
    ],
    hooks: {
      draw: [(plot) => drawMarks(plot, latest())],
      setCursor: [(plot) => latest().onPoint(stepUnder(plot))],
      ready: [
        (plot) =>
          plot.over.addEventListener("click", ({ offsetX }) => {
            const step = plot.data[0][plot.posToIdx(offsetX)];
            if (step !== undefined) latest().onChoose?.(step);
          }),
      ],
    },
  };
}

/** One figure over the recent steps. */
export function Trend(props: Props) {
  const { measure, ticks, swaps, held } = props;
  const propsRef = useRef(props);
  const { theme } = useContext(ThemeContext);
  useEffect(() => {
    propsRef.current = props;
  });

  const optionsFor = useCallback((width: number) => options(measure, width, () => propsRef.current), [measure]);
  const { containerRef, plotRef } = usePlot(optionsFor);

  useEffect(() => {
    plotRef.current?.setData([ticks.map(({ step }) => step), ticks.map((tick) => tick[measure.key])]);
  }, [plotRef, measure, ticks, swaps, held, theme]);

  return <div ref={containerRef} class="trend" style={{ height: `${HEIGHT}px` }} />;
}
