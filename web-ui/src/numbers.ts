// Arithmetic that several parts of the page need.

export const clamp = (value: number, least: number, most: number) => Math.min(Math.max(value, least), most);

export const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);

/** The greatest of any number of values, and at least 0. */
export const greatest = (values: number[]) => values.reduce((most, value) => Math.max(most, value), 0);

/** The value that a `share` of the values are below; 0 if there is none. */
export function quantile(values: number[], share: number): number {
  return values.toSorted((left, right) => left - right)[Math.round((values.length - 1) * share)] ?? 0;
}

/** The whole numbers from `first` up to, but not including, `end`. */
export const range = (first: number, end: number) =>
  Array.from({ length: Math.max(end - first, 0) }, (_, index) => first + index);
