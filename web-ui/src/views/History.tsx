import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";

import type { StepSummary } from "../feed/summary";
import { countOf, formatCount, formatTick, formatTime } from "../format";

const HEIGHT = 168;

/** A canvas knows no CSS variables, so each draw looks the colour up. */
const themed = (name: string) => () => getComputedStyle(document.documentElement).getPropertyValue(name);

function series(label: string, colour: string, extra: uPlot.Series = {}): uPlot.Series {
  const value = (_plot: uPlot, microseconds: number | null) => (microseconds === null ? "" : formatTime(microseconds));
  return { label, stroke: themed(colour), width: 1.5, value, ...extra };
}

function options(width: number): uPlot.Options {
  const axis: uPlot.Axis = { stroke: themed("--muted"), font: "11px system-ui, sans-serif", ticks: { show: false } };
  const wholeSteps = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);
  return {
    width,
    height: HEIGHT,
    legend: { markers: { stroke: (_plot, index) => (index === 1 ? "var(--backward)" : "var(--exposed)") } },
    cursor: { y: false, drag: { x: false, y: false } },
    scales: { x: { time: false }, y: { range: (_plot, _least, most) => [0, Math.max(most, 1) * 1.1] } },
    axes: [
      { ...axis, size: 24, space: 80, incrs: wholeSteps, grid: { show: false } },
      {
        ...axis,
        size: 60,
        grid: { stroke: themed("--line"), width: 1 },
        values: (_plot, ticks) => ticks.map(formatTick),
      },
    ],
    series: [
      { label: "Step", value: (_plot, step: number | null) => (step === null ? "" : formatCount(step)) },
      series("Backward", "--backward"),
      series("Exposed", "--exposed", { fill: themed("--exposed-wash") }),
    ],
  };
}

/** Backward time and exposed time over the recent steps. */
export function History({ history, lostEvents }: { history: StepSummary[]; lostEvents: number }) {
  const containerRef = useRef<HTMLDivElement>(null);
  const plotRef = useRef<uPlot | null>(null);

  useEffect(() => {
    const container = containerRef.current;
    if (container === null) return;
    const plot = new uPlot(options(container.clientWidth), [[], [], []], container);
    plotRef.current = plot;

    const resizes = new ResizeObserver(() => plot.setSize({ width: container.clientWidth, height: HEIGHT }));
    resizes.observe(container);
    const darkTheme = matchMedia("(prefers-color-scheme: dark)");
    const repaint = () => plot.redraw();
    darkTheme.addEventListener("change", repaint);
    return () => {
      darkTheme.removeEventListener("change", repaint);
      resizes.disconnect();
      plot.destroy();
    };
  }, []);

  useEffect(() => {
    const column = (field: keyof StepSummary) => history.map((summary) => summary[field]);
    plotRef.current?.setData([column("step"), column("backwardUs"), column("exposedUs")]);
  }, [history]);

  return (
    <section class="card history" aria-label="History">
      <header>
        <h2>History</h2>
        <p>
          {countOf(history.length, "step")}, mean over the ranks
          {lostEvents > 0 && ` · ${countOf(lostEvents, "event")} skipped to keep up`}
        </p>
      </header>
      <div ref={containerRef} />
    </section>
  );
}
