import { useContext, useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";

import { formatCount, formatNorm } from "../format";
import { plotAxis, WHOLE_STEPS } from "../plotAxes";
import { colour, ThemeContext } from "../shell/theme";
import type { Curve } from "./curves";

const HEIGHT = 150;

interface Props {
  steps: number[];
  curves: Curve[];
  /** Is given a position among the steps. */
  onPoint: (position: number | null) => void;
}

function options(width: number, colours: string[], onPoint: Props["onPoint"]): uPlot.Options {
  return {
    width,
    height: HEIGHT,
    padding: [8, 12, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false } },
    // This is logarithmic. uPlot's enum for it is only a type.
    // eslint-disable-next-line @typescript-eslint/no-unsafe-enum-assignment
    scales: { x: { time: false }, y: { distr: 3, range: rangeOf } },
    axes: [
      {
        ...plotAxis,
        size: 18,
        space: 70,
        incrs: WHOLE_STEPS,
        grid: { show: false },
        values: (_plot, steps) => steps.map(formatCount),
      },
      {
        ...plotAxis,
        size: 46,
        space: 18,
        grid: { stroke: () => colour("line"), width: 1, filter: (_plot, norms) => norms.map(ifPowerOfTen) },
        values: (_plot, norms: (number | null)[]) => norms.map((norm) => (norm === null ? "" : formatNorm(norm))),
      },
    ],
    series: [{}, ...colours.map((name) => ({ stroke: () => colour(name), width: 1.25, points: { size: 3 } }))],
    hooks: { setCursor: [(plot) => onPoint(plot.cursor.idx ?? null)] },
  };
}

/** uPlot's own would reach to whole powers of ten, and flatten the curves. */
function rangeOf(_plot: uPlot, least: number | null, most: number | null): uPlot.Range.MinMax {
  const toOneDigit = (value: number, round: (value: number) => number) => {
    const power = 10 ** Math.floor(Math.log10(value));
    return round(value / power) * power;
  };
  return [toOneDigit((least ?? 1) / 1.05, Math.floor), toOneDigit((most ?? 1) * 1.05, Math.ceil)];
}

function ifPowerOfTen(value: number): number | null {
  const exponent = Math.log10(value);
  return Math.abs(exponent - Math.round(exponent)) < 1e-6 ? value : null;
}

/** Curves over the steps, on a logarithmic axis. That has no place for a zero, which leaves a gap. */
export function NormChart({ steps, curves, onPoint }: Props) {
  const containerRef = useRef<HTMLDivElement>(null);
  const plotRef = useRef<uPlot | null>(null);
  const { theme } = useContext(ThemeContext);
  const colours = curves.map((curve) => curve.colour).join(" ");

  useEffect(() => {
    const container = containerRef.current;
    if (container === null) return;
    const plot = new uPlot(options(container.clientWidth, colours.split(" "), onPoint), undefined, container);
    plotRef.current = plot;
    const resizes = new ResizeObserver(() => plot.setSize({ width: container.clientWidth, height: HEIGHT }));
    resizes.observe(container);
    return () => {
      resizes.disconnect();
      plot.destroy();
    };
  }, [colours, onPoint]);

  useEffect(() => {
    const drawn = ({ values }: Curve) => values.map((norm) => (norm !== null && norm > 0 ? norm : null));
    plotRef.current?.setData([steps, ...curves.map(drawn)]);
  }, [steps, curves, theme]);

  return <div ref={containerRef} class="norm-chart" style={{ height: `${HEIGHT}px` }} />;
}
