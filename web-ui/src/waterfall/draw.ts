// Paints the part of the waterfall that is in view.

import { colour } from "../shell/theme";
import { type Lane, type Phase, PHASES } from "./lanes";
import { HEADING_PX, type Rows } from "./rows";
import type { TimeAxis } from "./timeAxis";

const HATCH_PX = 6;
/** So that a short phase does not vanish. */
const LEAST_BAR_PX = 1.5;

/** What to paint: the rows from `top` to `bottom`. */
export interface Picture {
  lanes: Lane[];
  rows: Rows;
  axis: TimeAxis;
  top: number;
  bottom: number;
}

type Pen = CanvasRenderingContext2D;

/** Diagonal stripes over a faint ground. */
function hatching(pen: Pen, ink: string): CanvasPattern | string {
  const size = Math.round(HATCH_PX * devicePixelRatio);
  const tile = new OffscreenCanvas(size, size);
  const tilePen = tile.getContext("2d");
  if (tilePen === null) return ink;
  tilePen.fillStyle = tilePen.strokeStyle = ink;
  tilePen.lineWidth = size / 3;
  for (const shift of [-size, 0, size]) {
    tilePen.moveTo(shift - size, 2 * size);
    tilePen.lineTo(shift + 2 * size, -size);
  }
  tilePen.stroke();
  tilePen.globalAlpha = 0.4;
  tilePen.fillRect(0, 0, size, size);
  const pattern = pen.createPattern(tile, "repeat");
  pattern?.setTransform(new DOMMatrix().scale(1 / devicePixelRatio));
  return pattern ?? ink;
}

/** Fills a stretch of time. */
function bar(pen: Pen, axis: TimeAxis, fromUs: number, toUs: number, y: number, height: number): void {
  const [left, right] = [Math.max(axis.x(fromUs), -1), Math.min(axis.x(toUs), axis.width + 1)];
  if (toUs > fromUs && right > left) pen.fillRect(left, y, Math.max(right - left, LEAST_BAR_PX), height);
}

/** One phase of a lane's `buckets`. Squeezed rows share lines of pixels, in which bars that touch are drawn as one. */
function drawPhase(pen: Pen, { lanes, rows, axis }: Picture, phase: Phase, lane: number, buckets: number[]): void {
  const { offsetUs = 0, buckets: timings = [] } = lanes[lane] ?? {};
  const height = Math.max(Math.round(rows.rowHeight * phase.thickness), 1);
  const pixelUs = axis.timeAt(1) - axis.timeAt(0);
  const runs: { y: number; fromUs: number; toUs: number }[] = [];
  for (const bucket of buckets) {
    const timing = timings[bucket];
    if (timing === undefined || timing[phase.to] <= timing[phase.from]) continue;
    const [fromUs, toUs] = [offsetUs + timing[phase.from], offsetUs + timing[phase.to]];
    const y = Math.round(rows.topOf({ lane, bucket }) + (rows.rowHeight - height) / 2);
    const run = runs.at(-1);
    if (run?.y === y && fromUs >= run.fromUs && fromUs <= run.toUs + pixelUs) run.toUs = Math.max(run.toUs, toUs);
    else runs.push({ y, fromUs, toUs });
  }
  for (const { y, fromUs, toUs } of runs) bar(pen, axis, fromUs, toUs, y, height);
}

export function draw(canvas: HTMLCanvasElement, picture: Picture): void {
  const { lanes, rows, axis, top, bottom } = picture;
  const [width, height] = [Math.round(axis.width * devicePixelRatio), Math.round((bottom - top) * devicePixelRatio)];
  // Setting a size, even the same, allocates the pixels anew.
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const pen = canvas.getContext("2d");
  if (pen === null) return;
  pen.reset();
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(0, -top);

  const [grid, wash, exposed, text] = [colour("line"), colour("exposed-wash"), colour("exposed"), colour("text")];
  // Squeezed rows have no room for stripes, and their thin lines merge into an area that would outshine the rest.
  const stripes = hatching(pen, colour("waiting"));
  const special: Record<string, CanvasPattern | string> = rows.areNamed
    ? { waiting: stripes }
    : { queued: colour("queued-faint") };
  const inks = PHASES.map((phase) => ({ phase, ink: special[phase.name] ?? colour(phase.name) }));
  for (const { lane: index, buckets } of rows.between(top, bottom)) {
    const lane = lanes[index];
    if (lane === undefined) continue;
    const laneTop = Math.max(index * rows.laneHeight + HEADING_PX - 2, top);
    const laneHeight = Math.max(Math.min((index + 1) * rows.laneHeight - 4, bottom) - laneTop, 0);
    const backwardEndUs = lane.offsetUs + lane.backward_us;

    pen.fillStyle = grid;
    for (const tick of axis.ticks()) pen.fillRect(Math.round(axis.x(tick)), laneTop, 1, laneHeight);
    pen.fillStyle = stripes;
    bar(pen, axis, lane.waitsEndUs - lane.wait_before_us, lane.waitsEndUs, laneTop, laneHeight);
    pen.fillStyle = wash;
    bar(pen, axis, backwardEndUs, backwardEndUs + lane.exposed_us, laneTop, laneHeight);
    pen.fillStyle = exposed;
    bar(pen, axis, backwardEndUs, backwardEndUs + lane.exposed_us, laneTop, 1);

    // Phase by phase, so that where squeezed rows overlap, the later and costlier phase shows.
    for (const { phase, ink } of inks) {
      pen.fillStyle = ink;
      drawPhase(pen, picture, phase, index, buckets);
    }

    pen.strokeStyle = text;
    pen.setLineDash([4, 3]);
    pen.beginPath();
    pen.moveTo(Math.round(axis.x(backwardEndUs)) + 0.5, laneTop);
    pen.lineTo(Math.round(axis.x(backwardEndUs)) + 0.5, laneTop + laneHeight);
    pen.stroke();
  }
}
