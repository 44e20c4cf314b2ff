// What the axes of the charts over steps share.

import type uPlot from "uplot";

import { colour } from "./shell/theme";

export const FONT = "system-ui, sans-serif";
export const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);

export const plotAxis: uPlot.Axis = {
  stroke: () => colour("muted"),
  font: `10px ${FONT}`,
  ticks: { show: false },
  gap: 3,
};
