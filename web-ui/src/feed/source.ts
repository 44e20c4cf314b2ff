// One model's routes, with the plans and steps that were fetched from them.

import { type Client, withQuery } from "../api/client";
import type { Plan, Step, Trace } from "../api/schema";

const PLANS_KEPT = 8;

/** Fetches one of a model's routes. */
export type Get = <T>(route: string) => Promise<T>;

/** Steps of one rank, or of all. */
interface Fetched {
  rank: number | null;
  steps: Step[];
}

/** It lasts for one run, as the next job at the same address counts its plans and steps anew. */
export class Source {
  private readonly plans = new Map<number, Plan>();
  private latest: Fetched = { rank: null, steps: [] };
  private block: Fetched = { rank: null, steps: [] };
  /** The trace of the block, which a job may have forgotten by the time that the reader saves it. */
  blockTrace: Promise<Trace | null> = Promise.resolve(null);

  constructor(
    readonly client: Client,
    readonly model: number,
    readonly isRecord: boolean,
  ) {}

  path(route: string): string {
    return `models/${this.model}/${route}`;
  }

  private addPlan(plan: Plan): Plan {
    this.plans.set(plan.version, plan);
    const [oldest] = this.plans.keys();
    if (oldest !== undefined && this.plans.size > PLANS_KEPT) this.plans.delete(oldest);
    return plan;
  }

  async plan(get: Get, version: number): Promise<Plan> {
    return this.plans.get(version) ?? this.addPlan(await get<Plan>(withQuery("plan", { version })));
  }

  async latestStep(get: Get, rank: number | null): Promise<Step | undefined> {
    this.latest = { rank, steps: await get<Step[]>(withQuery("steps", { last: 1, rank })) };
    return this.latest.steps[0];
  }

  /** The steps of the block, if it is of that rank. */
  blockOf(rank: number | null): Step[] {
    return this.block.rank === rank ? this.block.steps : [];
  }

  /**
   * A step, fetched in a block of `count` with its neighbours up to `until`. A job soon forgets its steps, so without
   * the block a reader who had paused for a while could not step back.
   */
  async step(get: Get, step: number, rank: number | null, count: number, until: number): Promise<Step | undefined> {
    const findIn = (fetched: Fetched) =>
      fetched.rank === rank ? fetched.steps.find((kept) => kept.step === step) : undefined;
    const latest = findIn(this.latest);
    if (findIn(this.block) === undefined && (latest === undefined || count > 1)) {
      const query = { last: count, until: Math.min(step + (count >> 1), until), rank };
      const block = { rank, steps: await get<Step[]>(withQuery("steps", query)) };
      if (findIn(block) !== undefined) {
        this.block = block;
        // A block of one step is a large job's, whose trace would be megabytes.
        const isWanted = !this.isRecord && count > 1;
        const trace = isWanted ? this.client.get<Trace>(this.path(withQuery("trace", query))) : Promise.resolve(null);
        this.blockTrace = trace.catch(() => null);
      }
    }
    return findIn(this.block) ?? latest;
  }
}
