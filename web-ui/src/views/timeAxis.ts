import type { RankTiming } from "../feed/records";

const MOST_INTERVALS = 8;

/** The waterfall's scale, which all ranks share. */
export class TimeAxis {
  /** Round times from 0 to the axis's end, in microseconds. */
  readonly ticks: number[];
  private readonly endUs: number;

  constructor(ranks: RankTiming[]) {
    const lastEndOf = (rank: RankTiming) =>
      rank.buckets.reduce((latest, bucket) => Math.max(latest, bucket.end_us), rank.backward_us + rank.exposed_us);
    const longestUs = Math.max(MOST_INTERVALS, ...ranks.map(lastEndOf));
    const leastInterval = longestUs / MOST_INTERVALS;
    const power = 10 ** Math.floor(Math.log10(leastInterval));
    const interval = power * ([1, 2, 5].find((factor) => factor * power >= leastInterval) ?? 10);
    const intervals = Math.ceil(longestUs / interval);
    this.ticks = Array.from({ length: intervals + 1 }, (_, index) => index * interval);
    this.endUs = intervals * interval;
  }

  /** The style that puts an element at a time. */
  at(microseconds: number) {
    return { left: this.share(microseconds) };
  }

  /** The style that stretches an element between two times. */
  between(fromUs: number, toUs: number) {
    return { left: this.share(fromUs), width: this.share(Math.max(toUs - fromUs, 0)) };
  }

  private share(microseconds: number): string {
    return `${(100 * microseconds) / this.endUs}%`;
  }
}
