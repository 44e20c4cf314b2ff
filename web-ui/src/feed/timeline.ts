// What has arrived for one model over one connection.

import type { PolicySnapshot, PolicyTrail } from "./policyTrail";
import type { Plan, Step } from "./records";
import { type StepSummary, summariseStep } from "./summary";

/** The most steps in the history. */
export const HISTORY_LENGTH = 300;

/** A plan, with the latest step that ran under it. */
export interface Frame {
  plan: Plan;
  step: Step | null;
}

/** A timeline at one moment. */
export interface Snapshot {
  frame: Frame;
  history: StepSummary[];
  lostEvents: number;
  policies: PolicySnapshot;
}

/** Collects events as fast as they come, so that drawing can go at its own pace. */
export class Timeline {
  private plan: Plan;
  private frame: Frame;
  private readonly history: StepSummary[] = [];
  private lostEvents = 0;

  constructor(
    plan: Plan,
    earlierSteps: Step[],
    readonly policies: PolicyTrail,
  ) {
    this.plan = plan;
    this.frame = { plan, step: null };
    for (const step of earlierSteps) this.addStep(step);
  }

  /** The last step stays on show with its own plan until one has run under the new plan. */
  setPlan(plan: Plan): void {
    this.plan = plan;
    if (this.frame.step === null) this.frame = { plan, step: null };
  }

  /** A step may come twice, from the history and as an event. */
  addStep(step: Step): void {
    if (step.plan_version === this.plan.version && step.step > (this.frame.step?.step ?? -1)) {
      this.frame = { plan: this.plan, step };
    }
    if (step.step > (this.history.at(-1)?.step ?? -1)) {
      this.history.push(summariseStep(step));
      if (this.history.length > HISTORY_LENGTH) this.history.shift();
    }
  }

  addLostEvents(count: number): void {
    this.lostEvents += count;
  }

  snapshot(): Snapshot {
    const policies = this.policies.snapshot();
    return { frame: this.frame, history: [...this.history], lostEvents: this.lostEvents, policies };
  }
}
