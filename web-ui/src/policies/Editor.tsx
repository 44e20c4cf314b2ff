import { useEffect, useState } from "preact/hooks";

import type { Plan, Policy, Swap } from "../api/records";
import { repeat } from "../feed/connection";
import type { Source } from "../feed/source";
import { Problem } from "../Problem";
import { useAction } from "../useAction";
import { draftOf, type Drafts, kindOf, KINDS, requestOf } from "./drafts";
import { DropZone } from "./DropZone";
import { Picker } from "./Picker";
import { Preview } from "./Preview";

interface Props {
  source: Source;
  /** The swap whose policies the form begins with. */
  base: Swap | undefined;
  /** The plan that a preview is set against. */
  plan: Plan | null;
}

/** The job's policies. They are listed again after each swap, which may have come with an upload from elsewhere. */
function useLibrary({ client }: Source, swap: number | undefined) {
  const [library, setLibrary] = useState<Policy[]>([]);
  useEffect(() => {
    const list = async (signal: AbortSignal) => {
      setLibrary(await client.get<Policy[]>("policies", signal));
      stop();
    };
    // The top bar tells of a lost connection, and the next attempt follows.
    const stop = repeat(list, () => undefined);
    return stop;
  }, [client, swap]);
  const add = (policy: Policy) => setLibrary((known) => [...known.filter(({ name }) => name !== policy.name), policy]);
  return { library, add };
}

/** Uploads, configures, previews and activates policies. */
export function Editor({ source, base, plan }: Props) {
  const { library, add } = useLibrary(source, base?.id);
  const { busy, problem, run, forget } = useAction();
  const [drafts, setDrafts] = useState<Drafts>({});
  const [preview, setPreview] = useState<{ of: Drafts; plan: Plan } | null>(null);
  const isChanged = Object.keys(drafts).length > 0;

  const upload = async (file: File) => {
    const name = file.name.replace(/(.)\.wasm$/, "$1");
    const policy = await source.client.send<Policy>("PUT", `policies/${encodeURIComponent(name)}`, file);
    const kind = kindOf(policy);
    add(policy);
    setDrafts((others) => ({ ...others, [kind]: draftOf(policy, base?.[kind] ?? null) }));
  };
  const look = async () =>
    setPreview({ of: drafts, plan: await source.client.send<Plan>("POST", source.path("preview"), requestOf(drafts)) });
  const activate = async () => {
    await source.client.send("PUT", source.path("policy"), requestOf(drafts));
    setDrafts({});
  };
  const edit = (changed: Drafts) => {
    forget();
    setDrafts(changed);
  };
  const onSubmit = (event: Event) => {
    event.preventDefault();
    run("Planning", look);
  };

  return (
    <section class="card editor" aria-label="Try a policy">
      <header>
        <h2>Try a policy</h2>
        <p>It takes hold between two steps, on all ranks.</p>
      </header>
      <DropZone disabled={busy !== null} onFile={(file) => run("Uploading and compiling", () => upload(file))} />
      <form onSubmit={onSubmit}>
        {KINDS.map((kind) => (
          <Picker
            key={kind}
            kind={kind}
            library={library}
            inUse={base?.[kind] ?? null}
            draft={drafts[kind]}
            onChange={(draft) => edit({ ...drafts, [kind]: draft })}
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
            <button type="button" class="link" onClick={() => edit({})}>
              Discard changes
            </button>
          )}
          <p aria-live="polite">{busy !== null && `${busy}…`}</p>
        </div>
      </form>
      <Problem cause={problem} />
      {preview?.of === drafts && <Preview plan={preview.plan} present={plan} />}
    </section>
  );
}
