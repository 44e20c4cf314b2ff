import type { RankStatus, Status } from "../api/schema";
import { formatRuns, formatTime } from "../format";
import { greatest } from "../numbers";

/** The likely culprits come first. */
const STATES: [RankStatus["state"], string][] = [
  ["dead", "dead"],
  ["left", "left the group"],
  ["working", "not waiting"],
  ["gave-up", "gave up"],
  ["waiting", "waiting"],
];

/** Ranks in the same state and place. */
function groupsOf(ranks: RankStatus[]) {
  return STATES.flatMap(([state, words]) => {
    const alike = ranks.filter((rank) => rank.state === state);
    const places = new Set(alike.map(({ place }) => place));
    return [...places].map((place) => ({ words, place, members: alike.filter((rank) => rank.place === place) }));
  });
}

/** Who waits for whom in a stalled job. */
export function Stall({ status }: { status: Status }) {
  return (
    <section class="notice warning stall" aria-label="Stall">
      <div role="alert">
        <h2>The job is stalled</h2>
      </div>
      <p>{status.text}</p>
      <ul>
        {groupsOf(status.ranks).map(({ words, place, members }) => (
          <li key={`${words} ${place}`}>
            <strong>
              {members.length === 1 ? "Rank" : "Ranks"} {formatRuns(members.map(({ rank }) => rank))}: {words}
            </strong>
            {place !== "" && (
              <span>
                entered <code>{place}</code> {formatTime(greatest(members.map(({ since_us }) => since_us)))} ago
              </span>
            )}
          </li>
        ))}
      </ul>
    </section>
  );
}
