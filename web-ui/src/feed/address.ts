// What the page keeps in its URL. The token lives in the fragment, which a browser sends to no server or proxy.

import { useEffect, useState } from "preact/hooks";

const tokenOf = (fragment: string) => new URLSearchParams(fragment.slice(1)).get("token");

/** Puts a token in the URL. What a reader has `pasted` may also be the page's whole address. */
export function setToken(pasted: string): void {
  const token = tokenOf(/^https?:\/\/[^#]*(#.*)$/.exec(pasted)?.[1] ?? "") ?? pasted;
  location.hash = new URLSearchParams({ token }).toString();
}

/** The token in the URL; empty if there is none. */
export function useToken(): string {
  const [token, remember] = useState(tokenOf(location.hash));
  useEffect(() => {
    const onChange = () => remember(tokenOf(location.hash));
    addEventListener("hashchange", onChange);
    return () => removeEventListener("hashchange", onChange);
  }, []);
  return token ?? "";
}

/** The number of the model that the reader chose, as the URL has it, and a way to choose another. */
export function useChosenModel(): [chosen: string | null, choose: (model: number) => void] {
  const [chosen, remember] = useState(new URLSearchParams(location.search).get("model"));
  const choose = (model: number) => {
    const url = new URL(location.href);
    url.searchParams.set("model", String(model));
    history.replaceState(null, "", url);
    remember(String(model));
  };
  return [chosen, choose];
}
