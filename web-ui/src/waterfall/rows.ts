// Where the waterfall's rows lie: for each rank a heading, then a row a bucket.

import { clamp, range } from "../numbers";

/** The most that the rows take before they scroll. */
export const VIEW_PX = 480;
export const HEADING_PX = 24;
const GAP_PX = 6;
const ROW_PX = 18;
const LEAST_NAMED_ROW_PX = 12;
const LEAST_LANE_PX = 80;

/** A bucket on a rank, by their positions. */
export interface Cell {
  lane: number;
  bucket: number;
}

export class Rows {
  readonly rowHeight: number;
  readonly laneHeight: number;
  readonly height: number;
  /** Whether a row is tall enough for a line of text. */
  readonly areNamed: boolean;

  /** Rows that are `squeezed` give up their names, if need be, to show the whole step at once. */
  constructor(
    readonly lanes: number,
    readonly buckets: number,
    squeezed: boolean,
  ) {
    const room = Math.max(Math.floor(VIEW_PX / lanes), LEAST_LANE_PX) - HEADING_PX - GAP_PX;
    const fitting = room / Math.max(buckets, 1);
    this.areNamed = !squeezed || fitting >= LEAST_NAMED_ROW_PX;
    this.rowHeight = this.areNamed ? clamp(Math.floor(fitting), squeezed ? 0 : 15, ROW_PX) : fitting;
    this.laneHeight = HEADING_PX + Math.round(this.rowHeight * buckets) + GAP_PX;
    this.height = this.laneHeight * lanes;
  }

  topOf({ lane, bucket }: Cell): number {
    return lane * this.laneHeight + HEADING_PX + bucket * this.rowHeight;
  }

  cellAt(y: number): Cell | null {
    const lane = Math.floor(y / this.laneHeight);
    const cell = { lane, bucket: Math.floor((y - this.topOf({ lane, bucket: 0 })) / this.rowHeight) };
    return this.has(cell) ? cell : null;
  }

  has({ lane, bucket }: Cell): boolean {
    return lane >= 0 && lane < this.lanes && bucket >= 0 && bucket < this.buckets;
  }

  /** The cell `count` rows further down, or the nearest one. */
  moved({ lane, bucket }: Cell, count: number): Cell {
    const index = clamp(lane * this.buckets + bucket + count, 0, this.lanes * this.buckets - 1);
    return { lane: Math.floor(index / this.buckets), bucket: index % this.buckets };
  }

  /** The lanes that reach between two heights, each with its buckets that do. */
  between(top: number, bottom: number): { lane: number; buckets: number[] }[] {
    const lanes = range(Math.floor(top / this.laneHeight), Math.min(Math.ceil(bottom / this.laneHeight), this.lanes));
    return lanes.map((lane) => {
      const rowAt = (y: number) => clamp((y - this.topOf({ lane, bucket: 0 })) / this.rowHeight, 0, this.buckets);
      return { lane, buckets: range(Math.floor(rowAt(top)), Math.ceil(rowAt(bottom))) };
    });
  }
}
