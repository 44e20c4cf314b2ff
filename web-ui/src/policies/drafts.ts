// The policies that the reader is about to try.

import type { Policy, PolicyChoice, SwapRequest } from "../api/schema";
import { configOf, type Entries, entriesOf, type Field, fieldsOf, parseJson } from "./schema";

export const KINDS = ["bucketing", "reduction"] as const;
export type Kind = (typeof KINDS)[number];

/** A policy and its config as typed: into a form's `entries`, or as `json` where there are no fields. */
export interface Draft {
  policy: Policy;
  fields: Field[] | null;
  entries: Entries;
  json: string;
}

/** A kind that is left out stays as it is. */
export type Drafts = Partial<Record<Kind, Draft>>;

export const kindOf = ({ world }: Policy): Kind => (world === "bucketing" ? "bucketing" : "reduction");

/** A draft of `policy`. It begins with what was `typed` under its name, or else the config of its namesake in use. */
export function draftOf(policy: Policy, inUse: PolicyChoice | null, typed?: Draft): Draft {
  const config = inUse?.name === policy.name ? inUse.config : null;
  const fields = fieldsOf(policy.config_schema);
  if (typed !== undefined) return { ...typed, policy, fields };
  return { policy, fields, entries: entriesOf(fields ?? [], config), json: JSON.stringify(config ?? {}) };
}

/** The body of a preview or a swap. Throws an error that names the field at fault. */
export function requestOf(drafts: Drafts): SwapRequest {
  return Object.fromEntries(
    Object.entries(drafts).map(([kind, { policy, fields, entries, json }]) => {
      const config = fields === null ? parseJson(json, `the ${kind} config`, "JSON") : configOf(fields, entries);
      return [kind, { name: policy.name, sha256: policy.sha256, config }];
    }),
  );
}
