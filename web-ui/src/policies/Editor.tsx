import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";

import { causeOf, type Client } from "../api/client";
import type { Plan, Policy, Preview as Previewed, Suggestion, Swap } from "../api/schema";
import { repeat } from "../feed/connection";
import type { Source } from "../feed/source";
import { Problem } from "../Problem";
import { useAction } from "../useAction";
import { type Draft, draftOf, type Drafts, kindOf, KINDS, requestOf } from "./drafts";
import { DropZone } from "./DropZone";
import { Picker } from "./Picker";
import { Preview } from "./Preview";

interface Props {
  source: Source;
  /** The swap whose policies the form begins with. */
  base: Swap | undefined;
  /** The plan that a preview is set against. */
  plan: Plan | null;
  /** A policy that the reader has asked to preview from a finding. */
  suggested: Suggestion | null;
  /** That of the latest step. */
  planVersion: number | undefined;
  /** While the job is not, only a failure shows, and what was typed is kept for its return. */
  reachable: boolean;
}

/** The job's policies. They are listed again after each swap, which may have come with an upload from elsewhere. */
function useLibrary(source: Source, swap: number | undefined) {
  const [library, setLibrary] = useState<Policy[] | null>(null);
  // An upload calls off a listing that is under way, which would lack it.
  const [uploaded, setUploaded] = useState<Policy | null>(null);
  useLayoutEffect(() => {
    const list = async (signal: AbortSignal) => {
      setLibrary(await source.client.get<Policy[]>("policies", signal));
      stop();
    };
    // The top bar tells of a lost connection, and the next attempt follows.
    const stop = repeat(list, () => undefined);
    return stop;
  }, [source, swap, uploaded]);
  const add = (policy: Policy) => {
    setLibrary((known) => [...(known ?? []).filter(({ name }) => name !== policy.name), policy]);
    setUploaded(policy);
  };
  return { library, add };
}

/** Uploads a file under its own name. Throws an error that names it, as several may be dropped at once. */
async function send(client: Client, file: File): Promise<Policy> {
  try {
    // fetch would report this as a failure of the network.
    await file
      .slice(0, 1)
      .arrayBuffer()
      .catch(() => Promise.reject(new Error("it is a folder, or cannot be read")));
    const name = file.name.replace(/(.)\.wasm$/, "$1");
    return await client.send<Policy>("PUT", `policies/${encodeURIComponent(name)}`, file);
  } catch (error) {
    throw new Error(`${file.name} was not uploaded: ${causeOf(error)}`, { cause: error });
  }
}

/** Uploads, configures, previews and activates policies. */
export function Editor({ source, base, plan, suggested, planVersion, reachable }: Props) {
  const { library, add } = useLibrary(source, base?.id);
  const { busy, problem, run, forget } = useAction();
  const [drafts, setDrafts] = useState<Drafts>({});
  const [preview, setPreview] = useState<{ of: Drafts; basis: string; plan: Previewed } | null>(null);
  const isChanged = Object.keys(drafts).length > 0;
  // What was typed under each name outlasts a look at another policy, and a rebuilt file.
  const typedRef = useRef(new Map<string, Draft>());
  // What the drafts leave out comes from the job, so a preview holds only while that stays the same.
  const basisOf = ({ bucketing }: Drafts) => JSON.stringify([base?.id, bucketing === undefined && planVersion]);

  const choose = (policy: Policy) => {
    const kind = kindOf(policy);
    const draft = draftOf(policy, base?.[kind] ?? null, typedRef.current.get(policy.name));
    setDrafts((others) => ({ ...others, [kind]: draft }));
  };
  const upload = async (file: File) => {
    const policy = await send(source.client, file);
    add(policy);
    choose(policy);
  };
  const look = async (at: Drafts) => {
    const previewed = await source.client.send<Previewed>("POST", source.path("preview"), requestOf(at));
    setPreview({ of: at, basis: basisOf(at), plan: previewed });
  };
  const activate = async () => {
    await source.client.send("PUT", source.path("policy"), requestOf(drafts));
    setDrafts({});
  };
  const discard = () => {
    typedRef.current.clear();
    edit({});
  };
  const edit = (changed: Drafts) => {
    forget();
    setDrafts(changed);
  };
  const onSubmit = (event: Event) => {
    event.preventDefault();
    run("Planning", () => look(drafts));
  };

  const sectionRef = useRef<HTMLElement>(null);
  const takenRef = useRef(suggested);
  useEffect(() => {
    if (takenRef.current === suggested) return;
    sectionRef.current?.scrollIntoView({ block: "start" });
    // The library may still be loading.
    const policy = library?.find(({ name }) => name === suggested?.policy);
    if (policy === undefined) return;
    takenRef.current = suggested;
    const only = { [kindOf(policy)]: draftOf(policy, null) };
    edit(only);
    run("Planning", () => look(only));
    // eslint-disable-next-line react-hooks/exhaustive-deps -- only a click or the library's arrival may start it
  }, [suggested, library]);

  // A sharded model's buckets are FSDP's groups.
  const kinds = KINDS.filter((kind) => kind !== "bucketing" || plan?.bucketing !== "fsdp-groups");
  if (!reachable) return problem === null ? null : <p class="notice warning">{problem}</p>;
  return (
    <section ref={sectionRef} class="card editor" aria-label="Try a policy">
      <header>
        <h2>Try a policy</h2>
        <p>It takes hold between two steps, on all ranks.</p>
      </header>
      <DropZone onFile={(file) => run("Uploading and compiling", () => upload(file))} />
      <form onSubmit={onSubmit}>
        {kinds.map((kind) => (
          <Picker
            key={kind}
            kind={kind}
            library={library}
            inUse={base?.[kind] ?? null}
            draft={drafts[kind]}
            onChoose={(policy) => {
              forget();
              choose(policy);
            }}
            onChange={(draft) => {
              typedRef.current.set(draft.policy.name, draft);
              edit({ ...drafts, [kind]: draft });
            }}
          />
        ))}
        <div class="controls">
          <button type="submit" disabled={!isChanged || busy !== null}>
            Preview
          </button>
          <button
            type="button"
            class="primary"
            disabled={!isChanged || busy !== null}
            onClick={() => run("Activating", activate)}
          >
            Activate
          </button>
          {isChanged && busy === null && (
            <button type="button" class="link" onClick={discard}>
              Discard changes
            </button>
          )}
          <p aria-live="polite">{busy !== null && `${busy}…`}</p>
        </div>
      </form>
      <Problem cause={problem} />
      {preview?.of === drafts &&
        (preview.basis === basisOf(drafts) ? (
          <Preview plan={preview.plan} present={plan} />
        ) : (
          <p>The job's plan has changed since the preview. Preview again to see what this would give now.</p>
        ))}
    </section>
  );
}
