// Keeps the answer to a question fresh, as often as the job and the link can afford.

import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { causeOf, Refusal } from "../api/client";
import { RETRY_MS, sleep } from "./connection";
import type { Get, Source } from "./source";

/** What one question may fetch in the long run: 500 kB a second. */
const BYTES_PER_MS = 500;
/** A question rests for this many times as long as its answer took. */
const REST_FACTOR = 4;
const LOOK_MS = 100;
/** A hidden page still asks now and then, as its job may end before the reader comes back. */
const HIDDEN_REST_MS = 30_000;

export type Question<T> = (get: Get) => Promise<T>;

/** The latest answer, which stays through a failure and until a new question has one. */
export interface Answer<T> {
  value: T | null;
  problem: string | null;
}

/**
 * Asks a new `question` at once, and again after `news` has changed, with at least `restMs` between. A null question
 * asks nothing. An answer is not fetched again without news, as the job may have forgotten its steps by then.
 */
export function useAnswer<T>(source: Source, question: Question<T> | null, news: unknown, restMs: number): Answer<T> {
  const [answer, setAnswer] = useState<Answer<T>>({ value: null, problem: null });
  const newsRef = useRef(news);
  const askedAtRef = useRef(-Infinity);
  const answeredRef = useRef<{ question: Question<T>; news: unknown } | null>(null);
  useLayoutEffect(() => {
    newsRef.current = news;
  }, [news]);

  // A plain effect would run too late to stop the old answer from showing under the new question.
  useLayoutEffect(() => {
    if (question === null) return;
    const stopped = new AbortController();
    const isWanted = () => !stopped.signal.aborted;
    const isAnswered = () => answeredRef.current?.question === question && answeredRef.current.news === newsRef.current;
    const isResting = () => document.hidden && performance.now() - askedAtRef.current < HIDDEN_REST_MS;
    const waitWhile = async (holds: () => boolean) => {
      while (isWanted() && holds()) await sleep(LOOK_MS);
    };
    let bytes = 0;
    const get = async <Value>(route: string) => {
      const text = await source.client.text(source.path(route), stopped.signal);
      bytes += text.length;
      return JSON.parse(text) as Value;
    };

    const run = async () => {
      // A dragged slider makes a new question in every frame.
      await sleep(askedAtRef.current + LOOK_MS - performance.now());
      await waitWhile(isAnswered);
      while (isWanted()) {
        const askedAbout = newsRef.current;
        askedAtRef.current = performance.now();
        let mayPass = false;
        bytes = 0;
        try {
          const value = await question(get);
          if (isWanted()) setAnswer({ value, problem: null });
        } catch (error) {
          mayPass = !(error instanceof Refusal && error.status === 404);
          if (isWanted()) setAnswer(({ value }) => ({ value, problem: causeOf(error) }));
        }
        if (isWanted()) answeredRef.current = mayPass ? null : { question, news: askedAbout };
        const took = performance.now() - askedAtRef.current;
        await sleep(mayPass ? RETRY_MS : Math.max(restMs, bytes / BYTES_PER_MS, took * REST_FACTOR));
        await waitWhile(() => isResting() || isAnswered());
      }
    };
    void run();
    return () => stopped.abort();
  }, [source, question, restMs]);

  return answer;
}
