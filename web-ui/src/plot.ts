// What the charts over steps share.

import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";

import { formatCount } from "./format";
import { colour } from "./shell/theme";

export const FONT = "system-ui, sans-serif";
const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);

export const plotAxis: uPlot.Axis = {
  stroke: () => colour("muted"),
  font: `10px ${FONT}`,
  ticks: { show: false },
  gap: 3,
};

export const stepAxis: uPlot.Axis = {
  ...plotAxis,
  size: 18,
  space: 70,
  incrs: WHOLE_STEPS,
  grid: { show: false },
  values: (_plot, steps) => steps.map(formatCount),
};

/** Keeps a plot as wide as its container, and makes it anew when `optionsFor` changes. */
export function usePlot(optionsFor: (width: number) => uPlot.Options) {
  const containerRef = useRef<HTMLDivElement>(null);
  const plotRef = useRef<uPlot | null>(null);
  useEffect(() => {
    const container = containerRef.current;
    if (container === null) return;
    const options = optionsFor(container.clientWidth);
    const plot = new uPlot(options, undefined, container);
    plotRef.current = plot;
    const resizes = new ResizeObserver(() => plot.setSize({ width: container.clientWidth, height: options.height }));
    resizes.observe(container);
    return () => {
      resizes.disconnect();
      plot.destroy();
    };
  }, [optionsFor]);
  return { containerRef, plotRef };
}
