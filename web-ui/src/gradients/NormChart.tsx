import { useCallback, useContext, useEffect } from "preact/hooks";
import type uPlot from "uplot";

import { formatNorm } from "../format";
import { plotAxis, stepAxis, usePlot } from "../plot";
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
      stepAxis,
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
  const { theme } = useContext(ThemeContext);
  const colours = curves.map((curve) => curve.colour).join(" ");
  const optionsFor = useCallback((width: number) => options(width, colours.split(" "), onPoint), [colours, onPoint]);
  const { containerRef, plotRef } = usePlot(optionsFor);

  useEffect(() => {
    const drawn = ({ values }: Curve) => values.map((norm) => (norm !== null && norm > 0 ? norm : null));
    plotRef.current?.setData([steps, ...curves.map(drawn)]);
  }, [plotRef, steps, curves, theme]);

  return <div ref={containerRef} class="norm-chart" style={{ height: `${HEIGHT}px` }} />;
}
